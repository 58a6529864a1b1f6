// Preloaded into a process with fake devices, so that torch's C++ asks no driver for a context or a stream.

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <optional>

// Autograd orders the work on an accelerator by its streams. These two make it treat every device as it does a CPU.
namespace at::accelerator {

bool isAccelerator(c10::DeviceType) { return false; }

std::optional<c10::DeviceType> getAccelerator(bool checked) {
  return checked ? std::optional(c10::DeviceType::CUDA) : std::nullopt;
}

}  // namespace at::accelerator

// Every operation on a tensor first makes its device the current one. The CPU build has nothing that does so for CUDA.
extern "C" void register_device_guards() {
  using c10::DeviceType;
  using c10::impl::DeviceGuardImplRegistrar;
  using c10::impl::NoOpDeviceGuardImpl;
  DeviceGuardImplRegistrar(DeviceType::CUDA, new NoOpDeviceGuardImpl<DeviceType::CUDA>());
  DeviceGuardImplRegistrar(DeviceType::PrivateUse1, new NoOpDeviceGuardImpl<DeviceType::PrivateUse1>());
}
