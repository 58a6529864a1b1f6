"""Reading the tokenizer that a model was trained with."""

from tokenizers import Tokenizer

from longrein.models import kimi
from longrein.models.files import ModelFiles
from longrein.types.errors import LongreinError


def read_tokenizer(files: ModelFiles) -> Tokenizer:
    """Read a model's `tokenizer.json`, or Kimi's vocabulary. AutoTokenizer splits some text differently."""
    if kimi.has_tiktoken_vocabulary(files):
        return kimi.convert_tokenizer(files)
    path = files.folder / "tokenizer.json"
    if not path.exists():
        raise LongreinError(
            f"{files.folder} has no tokenizer.json. `AutoTokenizer.from_pretrained(...).save_pretrained(...)` "
            "writes one."
        )
    try:
        return Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises no narrower class.
        raise LongreinError(f"{path} is not a tokenizer: {error}. Download the model again.") from error
