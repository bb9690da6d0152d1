"""From an encoder's table rows to a method's vectors."""

from distrib.models.backbones.backbone import Backbone
from distrib.models.backbones.lightgcn import LightGCN

BACKBONES: dict[str, type[Backbone]] = {"mf": Backbone, "lightgcn": LightGCN}
