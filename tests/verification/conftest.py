import pytest
import torch

from cli.conftest import add_backend, command, start  # noqa: F401 (fixtures)
from integrations.conftest import SMALL

#: With `QUICK`, a cell takes some hundredths of a second.
PROMPTS = [[5, 17, 42, 9, 11, 80, 3], [7, 8], [60, 61, 62, 63]]
QUICK = {"prompts": PROMPTS, "tokens": 3}


def qwen3(dtype=torch.bfloat16, family="qwen3", **options):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("kitchen_cpu")
    config = transformers.AutoConfig.for_model(family, **SMALL | options)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for parameter in model.parameters():
            mean, deviation = (1, 0.2) if parameter.ndim == 1 else (0, 0.1)
            parameter.copy_(torch.randn(parameter.shape, generator=generator) * deviation + mean)
    return model.eval()


def red(report):
    return {name for name, cell in report.cells.items() if not cell.passed}


@pytest.fixture
def model():
    return qwen3()


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A checkpoint with no tokenizer."""
    path = tmp_path_factory.mktemp("model")
    qwen3().save_pretrained(path)
    return str(path)
