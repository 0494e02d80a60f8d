"""Every scene, in the order in which they run and are shown."""

from bench import idle, load, loaded, simulate, step

_ALL = [*idle.SCENES, *loaded.SCENES, step.SCENE, idle.GROWTH, *load.SCENES, simulate.SCENE]
SCENES = {scene.name: scene for scene in _ALL}
