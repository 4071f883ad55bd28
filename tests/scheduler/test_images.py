"""When images are encoded, and when their pixels travel. The state machine holds the results to be right."""

from minisgl.core import SamplingParams
from minisgl.core.images import Array, ImageLimits, PromptImage
from minisgl.core.messages import Request
from minisgl.core.plan import Capacity
from minisgl.scheduler.scheduler import Scheduler
from tests.fake_device import FakeDevice

PIXELS = {"pixel_values": Array("uint8", (1,), b"0")}


def request(id, *numbers):
    """A text token before each image of 10, and after the last."""
    images = tuple(PromptImage(1 + 11 * at, 10, bytes([number]), PIXELS) for at, number in enumerate(numbers))
    prompt = [1, *[0] * 10] * len(numbers) + [2]
    return Request(id, prompt, SamplingParams(max_tokens=1), 0, frozenset(), client=id, images=images)


def steps(*requests, chunk=100, budget=0, bidirectional=False, later=()):
    """Each step's row lengths, and the images that it encodes. One of `later` arrives after each step."""
    capacity = Capacity(500, 1, 8, 400, chunk, chunk, images=ImageLimits(10, budget, 100, bidirectional))
    scheduler, device, later, seen = Scheduler(capacity), FakeDevice(capacity), list(later), []
    for one in requests:
        scheduler.add(one)
    while plan := scheduler.plan():
        seen.append((plan.counts, [image.digest[0] for image in plan.images.encoded] if plan.images else []))
        scheduler.commit(device.run(plan))
        if later:
            scheduler.add(later.pop(0))
    return seen


def test_a_step_encodes_what_its_budget_allows():
    assert steps(request(0, 1, 2, 3), budget=20) == [([23], [1, 2]), ([11], [3])]
    assert steps(request(0, 1, 1, 1)) == [([34], [1])]


def test_a_chunk_may_end_inside_a_causal_image_whose_pixels_travel_once():
    assert steps(request(0, 1), chunk=5) == [([5], [1]), ([5], []), ([2], [])]


def test_a_bidirectional_image_runs_whole_whatever_the_budget():
    assert steps(request(0, 1), chunk=5, bidirectional=True) == [([1], []), ([10], [1]), ([1], [])]


def test_choices_of_a_prompt_share_its_images_and_its_prefix():
    assert steps(request(0, 1, 2), request(1, 1, 2)) == [([12], [1]), ([11, 1], [2])]


def test_short_prompts_pass_a_prompt_of_many_images_and_do_not_starve_it():
    seen = steps(request(0, *range(1, 7)), later=[request(id, 50 + id) for id in (1, 2)])
    assert [encoded for _, encoded in seen] == [[1], [51, 2], [52, 3], [4], [5], [6]]
