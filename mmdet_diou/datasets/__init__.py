"""Datasets in COCO and CrowdHuman format."""

from .coco_folder import CocoFolderDataset
from .coco_layouts import describe_folder
from .odgt import OdgtDataset

__all__ = ['CocoFolderDataset', 'OdgtDataset', 'describe_folder']
