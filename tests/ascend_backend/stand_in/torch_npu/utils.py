"""`torch_npu.utils`."""


def get_cann_version(module="CANN"):
    """The first release whose indexing asserts, as the stand-in's does."""
    return "9.1.0"
