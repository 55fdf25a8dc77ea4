"""ModernBERT."""

from samebits.families.family import Architecture, Family
from samebits.families.modernbert.text import ModernBert

FAMILY = Family(architectures={"modernbert": Architecture(ModernBert, is_encoder=True)})
