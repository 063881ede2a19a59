"""The values of `format` that are enforced, as patterns. Any other is an annotation, as JSON Schema has it."""

_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_MONTH_AND_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"(?!0000)(\d{{4}}-{_MONTH_AND_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"({_CLOCK}:[0-5]\d(\.\d+)?([zZ]|[+-]{_CLOCK})|23:59:60(\.\d+)?([zZ]|[+-]00:00))"  # Leap seconds are in UTC.
# RFC 3339 has no sign and no fractions in a duration, and skips no unit between two that it gives.
_DAYS = r"(\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)"
_HOURS = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"

_HEX = "[0-9a-fA-F]"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"


def _groups(most: int) -> str:
    return f"({_GROUP}(:{_GROUP}){{0,{most - 1}}})?" if most else ""


_IPV6 = "|".join(
    [
        f"({_GROUP}:){{6}}({_GROUP}:{_GROUP}|{_IPV4})",
        *(f"{_groups(before)}::{_groups(7 - before)}" for before in range(8)),
        *(f"{_groups(before)}::({_GROUP}:){{0,{5 - before}}}{_IPV4}" for before in range(6)),
    ]
)
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOSTNAME = rf"{_LABEL}(\.{_LABEL})*"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"
_MAILBOX = rf'({_ATOM}(\.{_ATOM})*|"([ !#-\[\]-~]|\\[ -~])+")'


def _in_uri(others: str) -> str:
    return rf"([\w.~!$&'()*+,;={others}-]|%{_HEX}{_HEX})"


_AUTHORITY = rf"({_in_uri(':')}*@)?({_in_uri('')}*|\[({_IPV6})\])(:\d*)?"
_PATH, _QUERY = _in_uri(":@/"), _in_uri(":@/?")
_SCHEME = "[a-zA-Z][a-zA-Z0-9+.-]*:"
_AFTER_SCHEME = rf"(//{_AUTHORITY}(/{_PATH}*)?|(?!//){_PATH}*)(\?{_QUERY}*)?(#{_QUERY}*)?"
_POINTER = "(/([^~/]|~[01])*)*"

_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": rf"P(\d+W|{_DAYS}({_HOURS})?|{_HOURS})",
    "email": rf"(?=.{{1,254}}$)(?=.{{1,64}}@[^@]*$){_MAILBOX}@({_HOSTNAME}|\[({_IPV4}|IPv6:({_IPV6}))\])",
    "hostname": rf"(?=.{{1,253}}$){_HOSTNAME}",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": _SCHEME + _AFTER_SCHEME,
    "uri-reference": f"({_SCHEME}|(?![^/?#]*:)){_AFTER_SCHEME}",
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"(0|[1-9]\d*)(#|{_POINTER})",
}
FORMATS = {name: f"^({pattern})$" for name, pattern in _FORMATS.items()}
