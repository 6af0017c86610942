import platform

import pytest

from tests.helpers import python

FREES_A_BLOCK = """
import sys, psutil
from keras_resnet.runtime import processes
processes.CORES = 2
{setup}
processes.keep_freed_memory()
block = b"x" * 200_000_000
before = psutil.Process().memory_info().rss
del block
print(round((before - psutil.Process().memory_info().rss) / 1e8))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
@pytest.mark.parametrize(("setup", "returned"), [("", 0), ("sys.modules['keras'] = None", 2)], ids=["own", "guest"])
def test_freed_memory_is_kept_only_in_the_commands_own_process(setup, returned):
    assert int(python(FREES_A_BLOCK.format(setup=setup))) == returned
