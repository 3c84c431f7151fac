"""Every change that the import makes to MMDetection, mmcv and mmengine; see ``table.py``."""
