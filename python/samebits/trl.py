"""TRL's trainers on samebits, where the sampler and the trainer give a token the same bits."""

from .integrations.trl._grpo import GRPOTrainer

__all__ = ["GRPOTrainer"]
