"""Each module's `RECIPES` maps a name to a recipe, a vocabulary and the weights' dtype.

A recipe takes the common text config and a token's id by its text. It returns config.json, and the
image settings or None.
"""

import importlib
import pkgutil

RECIPES = {
    name: recipe
    for module in pkgutil.iter_modules(__path__)
    for name, recipe in importlib.import_module(f"{__name__}.{module.name}").RECIPES.items()
}
