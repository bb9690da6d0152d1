"""From an encoder's table rows to a method's vectors."""

from distrib.models.backbones.backbone import Backbone

BACKBONES: dict[str, type[Backbone]] = {"mf": Backbone}
