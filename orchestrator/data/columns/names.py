"""What a column's name says about its use."""

import re

from labelfleet.workers.vision.decoding import IMAGE_SUFFIXES

IMAGE_FILE = rf"\.({'|'.join(sorted(suffix[1:] for suffix in IMAGE_SUFFIXES))})$"
PROBABILITY_SUFFIX = "_probability"

IMAGE = (
    r"(image|img|photo|picture|file)s?( ?(id|name|path|file|filename|file name|index))?"
    r"|path|fname"
)
ID = r"(.* )?(id|uid|uuid|guid)|idx|index|(row|sample|record) ?(id|no|number)|row|unnamed 0"
KEY = r"name|sample|instance|key|code|no|number"
FOLD = (
    r"((cv|k|test) ?)?folds?( ?(id|no|number|index|[0-9]+))?|cv"
    r"|split|subset|partition|is (valid|test|train)"
)
GROUP = r"(group|patient|subject)( ?(id|no|number))?"
COUNT = r"(n|num|number|count|total) .*|.* count"
LABEL_LIST = (
    rf"(?!{COUNT})(.* )?(labels|tags|cuis|concepts"
    r"|classes|categories|keywords|genres|targets|findings)"
    r"|(label|tag|concept|class|category|attribute) ?(ids|names|list)"
)
ONE_LABEL = r"(label|tag|cui|concept|class|category|keyword|genre|target|finding)( ?(id|name))?"
SLOT = r"(label|tag|concept|keyword|genre|finding) ?[0-9]+"
TARGET = r"y ?[0-9]+|y .+|(label|target|class|tag)( ?[0-9]+| .+)"
NOTE = r"(.* )?(notes?|comments?|remarks?)"
REMARK = (
    rf"{NOTE}|(.* )?(caption|description|url)"
    r"|scores|width|height|date|timestamp|license|annotator"
    rf"|{COUNT}|[xy] ?(min|max)|bbox"
)
CONTEXT = r"(patient )?(age|sex|gender)|view( position)?|source|site"
CONFIDENCE = r"confidence|present|value"


def is_named(pattern: str, name: str) -> bool:
    """Whether `name` fits, once `PatientID` and `patient_id` are both `patient id`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return re.fullmatch(pattern, re.sub(r"[\W_]+", " ", spaced).strip().lower()) is not None


def is_image_file(text: str) -> bool:
    return re.search(IMAGE_FILE, text, re.IGNORECASE) is not None
