"""Internal: projections in FP8. A layer is built as usual and then given a `Recipe`, so a family's
description says nothing of them."""
