"""samebits under TRL."""
