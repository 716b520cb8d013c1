import pytest

from fstload.vllm.offline import use_stand_in_platform

use_stand_in_platform()
pytest.register_assert_rewrite("harness")
