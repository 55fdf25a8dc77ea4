"""gpt-oss."""

from samebits.families.family import Architecture, Family, Published
from samebits.families.gpt_oss import harmony
from samebits.families.gpt_oss.gguf import GptOssLayout
from samebits.families.gpt_oss.text import GptOss

FAMILY = Family(
    architectures={"gpt_oss": Architecture(GptOss)},
    gguf_layouts={"gpt-oss": GptOssLayout},
    control_tokens=harmony.CONTROL_TOKENS,
    end_tokens=harmony.END_TOKENS,
    call_formats={harmony.SIGN: harmony.CALLS},
    efforts={harmony.SIGN: harmony.EFFORTS},
    sampling=[Published("gpt_oss", "", {"temperature": 1.0, "top_p": 1.0})],
)
