"""Every scene, in the order in which they run and are shown."""

from importlib import import_module
from importlib.util import find_spec

from bench import idle, loaded, step

SCENES = {scene.name: scene for scene in [*idle.SCENES, *loaded.SCENES, step.SCENE, idle.GROWTH]}
for _module in ("bench.load", "bench.simulate"):
    if find_spec(_module):
        SCENES |= {scene.name: scene for scene in import_module(_module).SCENES}
