"""What a column's name says about its use."""

import functools
import re

from labelfleet.workers.vision.decoding import IMAGE_SUFFIXES

IMAGE_FILE = rf"\.({'|'.join(sorted(suffix[1:] for suffix in IMAGE_SUFFIXES))})$"
PROBABILITY_SUFFIX = "_probability"

IMAGE = (
    r"(image|img|photo|picture|file)s?( ?(id|name|path|file|filename|file name|index))?"
    r"|path|fname"
)
INDEX = r"idx|index|(unnamed|level) 0( [0-9]+)?|index level [0-9]+"
_ENTITY = (
    r"group|patient|subject|cust(omer)?|client|user|account|member|person|participant|household"
    r"|employee|student|visitor|entity"
)
ID = (
    rf"(.* )?(id|uid|uuid|guid)|{INDEX}|row"
    rf"|(row|sample|record|{_ENTITY}) ?(id|no|nr|num|number)|({_ENTITY}) ?(key|code|ref)"
)
KEY = r"name|sample|instance|key|code|no|number"
SPLIT = r"(.* )?(split|subset|partition)|(data ?)?set|ml use"
FOLD = (
    r"((cv|k|test) ?)?folds?( ?(id|no|number|index|[0-9]+))?|cv"
    r"|split|subset|partition|is (valid|test|train)"
)
GROUP = r"(group|patient|subject)( ?(id|no|number))?|qid"
ENTITY = (
    rf"(.* )?({_ENTITY}) ?(id|uid|uuid|no|nr|num|number|key|code|ref)|({_ENTITY})( ?name)?|e ?mail"
)
KIND_ID = r"(.* )?(type|category|class|label|status|kind|annotator|rater|rad|license) id"
COUNT = r"(n|num|number|count|total) .*|.* count"
LABEL_LIST = (
    rf"(?!{COUNT})(.* )?(labels|tags|cuis|concepts"
    r"|classes|categories|keywords|genres|targets|findings)"
    r"|(label|tag|concept|class|category|attribute) ?(ids|names|list|string)"
)
THE_LABEL = r"(label|target)( ?(id|name))?"
ONE_LABEL = rf"{THE_LABEL}|(tag|cui|concept|class|category|keyword|genre|finding)( ?(id|name))?"
SLOT = r"(label|tag|concept|keyword|genre|finding)? ?[0-9]+"
TARGET = rf"(?!({ONE_LABEL})$)((y|label|target|class|tag)( ?[0-9]+| .+))"
GEOMETRY = (
    r"[xy] ?(min|max|cent(er|re)|pos(ition)?|coord(inate)?|axis|top|bottom|left|right)"
    r"|(b ?box|box)( .*)?|[xywh]|left|top|right|bottom"
)
TEXT = (
    r"(.* )?(text|sentence|message|review|title|body|content|caption|description|abstract"
    r"|question|query|tweet|summary|report|utterance|headline|note|comment|remark)s?"
)
NOTE = r"(.* )?(notes?|comments?|remarks?)"
CERTAINTY = r"conf(idence)?|prob(ability)?"
CONFIDENCE = rf"{CERTAINTY}|score|presen(t|ce)|value"
REMARK = (
    rf"{NOTE}|(.* )?(caption|description|url)|{COUNT}|{GEOMETRY}|{CERTAINTY}"
    r"|scores|width|height|date|timestamp|license|annotator|lead time|(created|updated) at"
)
CONTEXT = r"(patient )?(age|sex|gender)|view( position)?|source|site"
TRAIT = rf"(is|has) .*|{CONTEXT}|(fe)?male|smoker|married|member"


def is_named(pattern: str, name: str) -> bool:
    return re.fullmatch(pattern, words(name)) is not None


@functools.lru_cache(maxsize=2**16)
def words(name: str) -> str:
    """`patient id` for both `PatientID` and `patient_id`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return re.sub(r"[\W_]+", " ", spaced).strip().lower()


def is_image_file(text: str) -> bool:
    return f".{text.rpartition('.')[2].lower()}" in IMAGE_SUFFIXES and "." in text
