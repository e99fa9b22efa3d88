import inspect
import re
from typing import get_type_hints

import pytest

import dcp_ext
from dcp_ext.drop_in.options import CheckpointerOptions, InstallOptions

CLASSES = ("CheckpointWriter", "CheckpointReader", "LocalitySavePlanner", "LocalityLoadPlanner")


@pytest.mark.parametrize(
    ("front_end", "typed"),
    [
        (lambda **options: dcp_ext.Checkpointer("run", **options), CheckpointerOptions),
        (dcp_ext.install, InstallOptions),
    ],
)
def test_an_editor_sees_each_option_with_the_type_that_its_class_gives_it(front_end, typed):
    with pytest.raises(TypeError, match="unknown options") as refusal:
        front_end(unknown=1)
    accepted = re.findall(r"\w+", str(refusal.value).partition("It passes on")[2])
    hints = get_type_hints(typed)
    assert {name for name in hints if not name.startswith("_")} == {*accepted}
    for kind in CLASSES:
        for name, parameter in inspect.signature(getattr(dcp_ext, kind)).parameters.items():
            assert hints.get(name, parameter.annotation) == parameter.annotation
