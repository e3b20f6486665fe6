"""The table of algorithms. It names their classes, so that reading a recipe need not import torch."""

# The first is the default. An algorithm that extends another comes after it.
ALGORITHMS = {
    "eagle3": "draftsmith.models.eagle3.model:Eagle3",
    "dflash": "draftsmith.models.dflash.model:DFlash",
    "dflash2": "draftsmith.models.dflash2.model:DFlash2",
    "dspark": "draftsmith.models.dspark.model:DSpark",
    "mtp": "draftsmith.models.mtp.model:Mtp",
}
