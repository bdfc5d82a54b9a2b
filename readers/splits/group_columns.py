"""Columns whose names say that they identify people or products. Each of their groups stays on one side of a split."""

import re
from collections.abc import Iterable

_ID = "(id|ids|uid|no|nr|num|number|code|key|index|idx|name)"
_PEOPLE = "subject|subj|participant|patient|person|individual|volunteer|speaker|signer|writer|donor|athlete|proband"
# A bare `sub`, `user` or `animal` too often means something else.
_PERSON = re.compile(f"({_PEOPLE}){_ID}?|id({_PEOPLE})|(sub|pat|user|animal|case|lesion)(id|no|nr|num|number)|pid|mrn")
# The wider group comes first: a product's variants each have a SKU of their own.
_PRODUCTS = (
    re.compile("(parent|master)(sku|asin|id)|itemgroupid|style(id|no|number|code)|(url|product)?handle"),
    re.compile("(product|item|article|listing)(id|no|nr|num|number|code)|idproduct"),
    re.compile("(product|item|variant|seller)?(sku|asin|ean|ean13|upc|gtin|isbn|mpn)(id|no|number|code)?|product"),
)


def person_column(names: Iterable[str]) -> str | None:
    """The first that names people, as `subject`, `Participant ID` and `patient_id` do."""
    return _first(names, _PERSON)


def group_column(names: Iterable[str]) -> str | None:
    """The column that names people or, failing that, products, as `sku` and `product_id` do."""
    listed = list(names)
    return next(filter(None, (_first(listed, pattern) for pattern in (_PERSON, *_PRODUCTS))), None)


def _first(names: Iterable[str], pattern: re.Pattern[str]) -> str | None:
    return next((name for name in names if pattern.fullmatch(re.sub(r"[\W_]+", "", name).casefold())), None)
