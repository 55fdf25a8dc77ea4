"""gpt-oss."""

from samebits.families.family import Architecture, Family
from samebits.families.gpt_oss.gguf import GptOssLayout
from samebits.families.gpt_oss.text import GptOss

FAMILY = Family(
    architectures={"gpt_oss": Architecture(GptOss)},
    gguf_layouts={"gpt-oss": GptOssLayout},
)
