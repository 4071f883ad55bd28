"""Plans the vision tower's work: which images a step encodes, and where their rows go."""

from collections.abc import Callable

from minisgl.core.images import ImageLimits, ImageWork, PromptImage, Splice
from minisgl.core.plan import StepPlan
from minisgl.scheduler.sequence import Lease


class ImagePlanner:
    """Mirrors the device's LRU cache of encoded images, and keeps each step within the encoding budget.

    An image is encoded by the first step that computes one of its tokens. So one that lies in a cached prefix
    is never encoded, and its pixels stay here. Nothing is pinned between steps: an image that is evicted
    in mid-prompt is encoded again.
    """

    def __init__(self, limits: ImageLimits) -> None:
        self.limits = limits
        self.cached: dict[bytes, int] = {}  # each one's tokens, least recently used first
        self._begin_step()

    def _begin_step(self) -> None:
        self.is_full = False  # an image has had to wait, so a newcomer with images would too
        self._work, self._used = ImageWork(), dict[bytes, int]()
        self._num_encoded, self._has_served_oldest = 0, False

    def reserve(self, lease: Lease, count: int, is_oldest: bool, allocate: Callable[[int], bool]) -> int:
        """Plans the images in a chunk of about `count` tokens, halved until `allocate` finds it pages."""
        count = self._fit(lease, count, is_oldest)
        while count and not allocate(count):
            count = self._fit(lease, count // 2, is_oldest, may_grow=False)
        self._take(lease, count, is_oldest)
        return count

    def _fit(self, lease: Lease, count: int, is_oldest: bool, may_grow: bool = True) -> int:
        """Ends a chunk before the first image that must wait for another step. Returns its new length.

        So that it can't starve, the oldest prompt gets one image in a step whatever the budget. If it starts
        at a bidirectional image that is longer than the chunk, the chunk grows.
        """
        limits, start = self.limits, lease.num_planned_tokens
        used, num_encoded = dict(self._used), self._num_encoded
        is_owed = is_oldest and not self._has_served_oldest
        for image in _images_in(lease, start, start + count):
            cost = 0 if image.digest in self.cached or image.digest in used else image.length
            used[image.digest] = image.length
            is_split = limits.bidirectional and image.stop > start + count
            if is_split and may_grow and is_oldest and image.start <= start:
                count, is_split = image.stop - start, False
            has_room = sum(used.values()) + limits.max_tokens <= limits.cache_tokens
            is_affordable = not cost or not num_encoded or num_encoded + cost <= limits.budget
            if is_split or not (is_owed or (has_room and is_affordable)):
                self.is_full = True
                return max(0, image.start - start)
            num_encoded, is_owed = num_encoded + cost, False
        return count

    def _take(self, lease: Lease, count: int, is_oldest: bool) -> None:
        """Plans the images in the lease's next `count` tokens, which `_fit` has allowed."""
        start = lease.num_planned_tokens
        for image in _images_in(lease, start, start + count):
            if self.cached.pop(image.digest, None) is None:
                self._work.encoded.append(image)
                self._num_encoded += image.length
            self.cached[image.digest] = self._used[image.digest] = image.length
            first, stop = max(start, image.start), min(start + count, image.stop)
            self._work.splices.append(
                Splice(image.digest, lease.slot, first, first - image.start, stop - first)
            )
            self._has_served_oldest |= is_oldest

    def end_step(self, plan: StepPlan) -> None:
        """Evicts what no longer fits, and puts the step's work in the plan."""
        if self._work.splices:
            while sum(self.cached.values()) > self.limits.cache_tokens:
                del self.cached[next(iter(self.cached))]
            self._work.kept, plan.images = list(self.cached), self._work
        self._begin_step()


def _images_in(lease: Lease, start: int, stop: int) -> list[PromptImage]:
    return [
        image for image in lease.sequence.request.images if max(start, image.start) < min(stop, image.stop)
    ]
