# What type checkers see of the names that __init__.py imports on first use.
from pipeline.clip.importing.checkpoint import import_clip as import_clip
from pipeline.clip.importing.checkpoint import load_clip_weights as load_clip_weights
from pipeline.clip.loading import load_clip as load_clip
from pipeline.clip.openvino.model import OpenVinoClip as OpenVinoClip
from pipeline.derive.export.api import export as export
from pipeline.derive.pack.api import pack as pack
from pipeline.derive.remove import remove as remove
from pipeline.derive.select.api import select as select
from pipeline.errors import ShardtokError as ShardtokError
from pipeline.job.options import Job as Job
from pipeline.model.llada.tokenizer import ImagePreprocessor as ImagePreprocessor
from pipeline.model.llada.tokenizer import ImageTokenizer as ImageTokenizer
from pipeline.tokenize.task import run as run
from pipeline.tools.plan.forecast import plan as plan
from pipeline.tools.status import status as status
from pipeline.tools.verify.api import verify as verify
from pipeline.training.captions import CaptionTokenizer as CaptionTokenizer
from pipeline.training.pairs import PairDataset as PairDataset
from pipeline.training.tokens import TokenDataset as TokenDataset
from pipeline.training.transforms import ImageTransform as ImageTransform

__version__: str
