"""Random actions on the labelling page, from two devices, checked against a model of the table."""

import contextlib
import random
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import pytest
from helpers import read_rows
from review_helpers import (
    CLASSES,
    ServerProcess,
    click_button,
    get_photo_id,
    open_page,
    press_key,
    wait_until_ready,
    write_photos,
)

DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 360, "height": 640}
ACTION_WEIGHTS = {
    "label_photo": 42,
    "skip_photo": 10,
    "undo_decision": 20,
    "edit_photo": 12,
    "edit_concurrently": 4,
    "reload_page": 7,
    "kill_server": 5,
}


class Decision(NamedTuple):
    index: int
    device_index: int
    photo_id: str
    label: str


@dataclass
class Device:
    index: int
    page: Any
    # The model's values when the page last got a state, which the other device may have outdated.
    seen_decision: Decision | None = None
    seen_last_decision: Decision | None = None


class Simulation:
    """The model is a stack of decisions for each photo, whose top is the photo's row."""

    def __init__(self, devices, server, generator):
        self.devices, self.server, self.generator = devices, server, generator
        self.stacks, self.counts = defaultdict(list), Counter()

    def get_decision(self, photo_id):
        return next(reversed(self.stacks[photo_id]), None)

    def get_expected_labels(self):
        return {photo_id: stack[-1].label for photo_id, stack in self.stacks.items() if stack}

    def synchronize_device(self, device):
        """Record what the page has just loaded, and check the last decision that it shows."""
        tops = [stack[-1] for stack in self.stacks.values() if stack]
        last = max((top for top in tops if top.device_index == device.index), default=None)
        device.seen_decision = self.get_decision(get_photo_id(device.page))
        device.seen_last_decision = last
        expected_text = f"Last: {last.label or 'skipped'}" if last else "Nothing to undo"
        assert expected_text in device.page.inner_text("#last-text")

    def send_decision(self, device, label):
        if self.generator.random() < 0.5:
            press_key(device.page, str(CLASSES.index(label) + 1) if label else "s")
        else:
            click_button(device.page, f"#classes >> text='{label}'" if label else "#skip")

    def decide_photo(self, device, label):
        page, photo_id = device.page, get_photo_id(device.page)
        assert photo_id
        is_stale = self.get_decision(photo_id) != device.seen_decision
        self.send_decision(device, label)
        assert bool(page.inner_text("#problem")) == is_stale
        self.counts["conflict" if is_stale else "decision"] += 1
        if is_stale:
            assert get_photo_id(page) == photo_id
            click_button(page, "#keep")
        else:
            decision = Decision(self.counts["decision"], device.index, photo_id, label)
            self.stacks[photo_id].append(decision)
        self.return_to_queue(device)

    def return_to_queue(self, device):
        if device.page.is_visible("#keep, #gallery >> visible=true"):
            click_button(device.page, "#queue-new")
        self.synchronize_device(device)

    def open_photo(self, device, photo_id):
        label = self.get_decision(photo_id).label
        click_button(device.page, "#open-gallery")
        device.page.select_option("#filter-status", "labeled" if label else "skipped")
        if label:
            device.page.select_option("#filter-class", label)
        wait_until_ready(device.page)
        click_button(device.page, f"#thumbnails [data-id='{photo_id}']")
        assert get_photo_id(device.page) == photo_id
        self.synchronize_device(device)

    def choose_decided_photo(self):
        """Return one of the 40 newest decided photos, which fit on the gallery's first page."""
        tops = sorted(stack[-1] for stack in self.stacks.values() if stack)
        return self.generator.choice(tops[-40:]).photo_id

    def label_photo(self, device):
        self.decide_photo(device, self.generator.choice(CLASSES))

    def skip_photo(self, device):
        self.decide_photo(device, "")

    def undo_decision(self, device):
        decision = device.seen_last_decision
        press_key(device.page, "u")
        if not decision:
            return
        is_stale = self.get_decision(decision.photo_id) != decision
        assert bool(device.page.inner_text("#problem")) == is_stale
        if not is_stale:
            self.stacks[decision.photo_id].pop()
            if not self.stacks[decision.photo_id]:
                assert get_photo_id(device.page) == decision.photo_id
        self.return_to_queue(device)

    def edit_photo(self, device):
        self.open_photo(device, self.choose_decided_photo())
        self.label_photo(device)

    def edit_concurrently(self, _device):
        photo_id = self.choose_decided_photo()
        for device in self.devices:
            self.open_photo(device, photo_id)
        for device in self.generator.sample(self.devices, 2):
            self.label_photo(device)

    def reload_page(self, device):
        open_page(device.page, device.page.url)
        self.synchronize_device(device)

    def kill_server(self, device):
        self.server.kill()
        self.send_decision(device, "")
        assert "does not answer" in device.page.inner_text("#problem")
        self.server.start()


def run_sequence(browser, directory, viewports, actions, generator):
    """Run `actions`, compare the table with the model after each, and return the outcome counts."""
    table, errors = directory / "labels.csv", []
    server = ServerProcess(write_photos(directory, len(actions) + 20), table)
    with contextlib.ExitStack() as stack:
        server.start()
        stack.callback(server.kill)
        devices = []
        for index, viewport in enumerate(viewports):
            page = stack.enter_context(browser.new_page(viewport=viewport))
            page.on("pageerror", lambda error: errors.append(error))
            open_page(page, f"http://127.0.0.1:{server.port}")
            devices.append(Device(index, page))
        assert len({get_photo_id(device.page) for device in devices}) == 2
        simulation = Simulation(devices, server, generator)
        for step, action in enumerate(actions):
            if action.startswith("edit") and not simulation.get_expected_labels():
                action = "label_photo"
            getattr(simulation, action)(devices[generator.random() < 0.3])
            rows = read_rows(table) if table.exists() else []
            assert sorted((row["digest"], row["label"]) for row in rows) == sorted(
                simulation.get_expected_labels().items()
            ), f"step={step}, action={action}"
    assert errors == []
    return simulation.counts


def test_each_action_matches_the_model(phone, tmp_path):
    actions = ["label_photo", "skip_photo", "edit_concurrently", "kill_server", "reload_page"]
    actions += ["undo_decision", "label_photo"]
    browser = phone.context.browser
    counts = run_sequence(browser, tmp_path, (PHONE, DESKTOP), actions, random.Random(0))
    assert counts == {"decision": 4, "conflict": 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "viewports"), [(1, (DESKTOP, PHONE)), (2, (PHONE, DESKTOP))], ids=["desktop", "phone"]
)
def test_random_sequence_matches_the_model(phone, tmp_path, seed, viewports):
    generator = random.Random(seed)
    actions = generator.choices(list(ACTION_WEIGHTS), list(ACTION_WEIGHTS.values()), k=500)
    counts = run_sequence(phone.context.browser, tmp_path, viewports, actions, generator)
    assert counts["decision"] > 250
    assert counts["conflict"] > 10
