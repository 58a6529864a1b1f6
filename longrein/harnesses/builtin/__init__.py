"""The built-in adapters. Each uses only settings that its harness documents."""
