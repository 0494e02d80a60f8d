"""Every scene, in the order in which they run and are shown."""

from importlib import import_module
from importlib.util import find_spec

from bench import idle, load, loaded, step

_ALL = [*idle.SCENES, *loaded.SCENES, step.SCENE, idle.GROWTH, *load.SCENES]
if find_spec("bench.simulate"):
    _ALL += import_module("bench.simulate").SCENES
SCENES = {scene.name: scene for scene in _ALL}
