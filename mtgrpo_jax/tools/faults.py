"""What counts as the server's fault, and not the model's."""

import re
import time
from collections.abc import Sequence

from mtgrpo_jax.errors import Problems

# A word counts alone or in an error's code (quota_exceeded, userRateLimitExceeded), but not as a part of another name
# (quota_year, sales_quota, quota.csv).
_CODE = r"[_-]?(exceed|exhaust|reach|hit|error|exception|client|access|operation|failure)"
_NAME_START = rf"(?:(?<!\w)|(?=[a-z]+(?:_limit)?{_CODE})|(?=rate_?limited))"
_NAME_END = rf"(?={_CODE}|(?![\w/]|\.[a-z]{{2,7}}\b))"
_USED_UP = r"\b(exceed|exhaust|reached|hit\b|used|consumed|depleted|insufficient|not enough|limit|left\b|remaining)"
DEFAULT_PATTERNS = (
    r"\b(HTTP(/[\d.]+)?|status|code|error)[\W_]{1,4}(40[123]|429)\b|\b403\W{1,3}(client error|forbidden)",
    r"too many requests|\b(usage|plan|request|daily|monthly) limit|^\W*429\W*$",
    rf"{_NAME_START}(rate[ _-]?limit(s|ed|er|ing)?|throttl(ed|ing)){_NAME_END}",
    r"(insufficient|exceeded( your)?( current)?|out of|over)[ _-]quota(?!\w)|quota[ _.-]?(exceed|exhaust|reach|error)",
    rf"{_NAME_START}quotas?{_NAME_END}(?=.{{0,60}}{_USED_UP})",
    rf"{_USED_UP}.{{0,60}}?{_NAME_START}(?P<word>quotas?){_NAME_END}",
    r"payment required|(insufficient|out of|not enough) (API )?credits|limit reach\b",
    rf"{_NAME_START}(unauthori[sz]ed|unauthenticated){_NAME_END}",
    r"authentication[ _](failed|error|required)|invalid_auth|not_authed",
    r"(invalid|incorrect|unknown|missing|expired|revoked|bad)[ _](api[ _-]?key|(access|auth|api)[ _]token|credentials)",
    r"(api[ _-]?key|(access|auth|api)[ _]token)\b.{0,20}\b(invalid|missing|expired|revoked|not (valid|set))",
    r"token_(revoked|expired)",
    r"^Error \[(AUTH|NETWORK|SERVER)\]",  # Polygon's server
)
# Many servers hand on their API's refusal as an ordinary result.
_READS_AS_ERROR = re.compile(r'\W*(error\b|ok"\s*:\s*false|status"\s*:\s*"error")', re.I)
# Such an error quotes names from the data or the schema, so single words prove nothing: "no such column: quota".
_ABOUT_A_NAME = re.compile(
    r"\b(no such|unknown|ambiguous|invalid|undefined|has no) (column|table|field|attribute|function|file|identifier)"
    r"|\b(column|relation|table|field|function)\b.{0,80}\b(does not exist|doesn't exist|not found|is ambiguous)"
    r"|\bis not defined|\bKeyError\b|constraint failed|violates .{0,20}constraint"
    r"|\d validation errors? for |input validation error",
    re.I,
)
_SEARCHED = 2000  # characters at the start of an error


class ToolFault(Exception):
    """A call failed, and it is not the model's fault. The episode gets no score."""


class Refused(ToolFault):
    """The server did not act on the call, so any call may be tried again."""

    def __init__(self, message: str, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after  # seconds


class AmbiguousFault(ToolFault):
    """A failure that the call's arguments may have caused. It is a fault only if the server fails for others too."""

    def __init__(self, message: str, as_result: str) -> None:
        super().__init__(message)
        self.as_result = as_result  # what the model reads if its call was the cause
        self.sent_at = time.monotonic()


class NoAnswer(AmbiguousFault):
    """The call hung, or the server's process ended during it."""

    def __init__(self, message: str, as_result: str, *, max_retries: int) -> None:
        super().__init__(message, as_result)
        self.max_retries = max_retries  # few, since each retry may hold up the other episodes again


class Queued(ToolFault):
    """The call ran out of time behind other calls. It is a fault unless a call of its own episode has hung."""


class SessionLost(ToolFault):
    """The model's calls have ended the episode's own session with a stateful server. The episode has failed."""


class FaultPatterns:
    """Finds errors of authentication, quota and rate in what a tool returns."""

    def __init__(self, patterns: Sequence[str] | None) -> None:
        self._are_default = patterns is None
        self._patterns = []
        with Problems() as problems:
            for pattern in DEFAULT_PATTERNS if patterns is None else patterns:
                try:
                    self._patterns.append(re.compile(pattern, re.I))
                except (re.error, OverflowError, RecursionError) as error:
                    problems.add(f"tools.fault_patterns: {pattern!r} is no regular expression ({error}).")
            for compiled in self._patterns:
                if compiled.search(""):
                    problems.add(f"tools.fault_patterns: {compiled.pattern!r} matches every error.")

    def match(self, text: str, *, ok: bool, call: str) -> bool:
        """Whether a result tells of a fault.

        Words that only echo the `call` don't count: a model could write them to escape a bad score.
        """
        if ok and not _READS_AS_ERROR.match(text):
            return False
        text = text[:_SEARCHED]
        quotes_names = self._are_default and _ABOUT_A_NAME.search(text)
        matches = (match for pattern in self._patterns for match in pattern.finditer(text))
        found = (match.groupdict().get("word") or match[0] for match in matches)
        return any(not _echoes(words, call) and (" " in words or not quotes_names) for words in found)


def _echoes(found: str, call: str) -> bool:
    words, written = (re.findall(r"[^\W_]+", re.sub(r"\\[nrt]", " ", text).lower()) for text in (found, call))
    return bool(words) and (" ".join(words) in " ".join(written) or (words[-1].isdigit() and words[-1] in written))
