"""A labelling session: serializes the devices' requests, and builds the responses."""

import threading
import uuid
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from kcotton.active_learning.class_mapping import find_similar_class
from kcotton.active_learning.label_store import LabelStore, Snapshot
from kcotton.active_learning.label_table import LabelTable
from kcotton.active_learning.pool import Pool, SuspectLabel, group_copies
from kcotton.active_learning.review_queues import BatchSelector, Guess, Leases
from kcotton.active_learning.review_records import (
    Card,
    CardDecision,
    ClassCheck,
    ClassEntry,
    GalleryPage,
    LastDecision,
    Queue,
    ReviewState,
)
from kcotton.active_learning.sample_targets import compute_plot_targets, format_plot_name
from kcotton.datasets.dataset import Photo
from kcotton.datasets.label_schema import Annotation
from kcotton.datasets.review_history import Event, rename_annotation
from kcotton.utils.errors import KcottonError
from kcotton.utils.files import compute_file_digest
from kcotton.utils.terminal import replace_control_characters

# The window, in decisions, over which the page reports prediction accuracy.
_RECENT_DECISION_COUNT = 20
_MAX_LISTED_FILES = 20
_TEACH_STEP = "When you are done, give that file to kcotton teach as --data."
_AUDIT_STEP = "When you are done, give that file to kcotton audit or run as a second --data."
_SURVEY_STEP = (
    "Reach each plot's target with no photo skipped, and give that file to kcotton survey as "
    "--checked."
)


class ReviewSession:
    """A thread-safe labelling session. All decisions are in the table and its history."""

    def __init__(
        self,
        classes: list[str],
        pool: Pool | None,
        doubts: list[SuspectLabel],
        table: LabelTable,
        sample: Sequence[Photo] = (),
        audit_photos: Sequence[list[Photo]] | None = None,
    ) -> None:
        """Initialize the queues.

        Args:
            classes: The run's classes.
            pool: The unlabelled photos, with a model's predictions.
            doubts: The run's suspect labels.
            table: Where decisions are stored.
            sample: A survey's photos, in order. They get no predictions, which would bias labels.
            audit_photos: The copies of each unlabelled photo if the run has no model, else None.
        """
        self._table, self._schema, self._model_classes = table, table.schema, classes
        self._lock, self._leases = threading.RLock(), Leases()
        self._files_by_id: dict[str, list[Photo]] = {}
        self._id_by_digest: dict[str, str] = {}
        self._doubt_guesses = {
            self._register_photo(item.files): Guess(item.guess, item.confidence) for item in doubts
        }
        self._plot_targets = compute_plot_targets(sample)
        self._next_step = _TEACH_STEP if audit_photos is None else _AUDIT_STEP
        groups, self._selector = list(audit_photos or ()), None
        if sample:
            target_digests = set().union(*(plot.target_digests for plot in self._plot_targets))
            ordered_photos = sorted(sample, key=lambda photo: photo.digest not in target_digests)
            groups, self._next_step = [[photo] for photo in ordered_photos], _SURVEY_STEP
        elif pool:
            groups = group_copies(pool.photos, pool.copies)
        new_ids = dict.fromkeys(map(self._register_photo, groups))
        excluded_ids = set(self._doubt_guesses)
        if pool:
            id_by_row = [self._id_by_digest[photo.digest] for photo in pool.photos]
            excluded_ids.update(id_by_row[row] for row in pool.trained_on.nonzero()[0])
            self._selector = BatchSelector(pool, id_by_row)
        self._new_ids = [photo_id for photo_id in new_ids if photo_id not in excluded_ids]
        self._store = LabelStore(table, classes, self._files_by_id)

    def find_file(self, card_id: str) -> Path:
        """Return the original or cached file of `card_id` whose digest still matches."""
        if not (photos := self._files_by_id.get(card_id)):
            with self._lock:
                photos = self._store.get_files(card_id)
        cause = "was moved or replaced"
        for photo in photos:
            for file, digest in dict.fromkeys((photo.origin, (photo.file, photo.digest))):
                try:
                    if compute_file_digest(file).startswith(digest):
                        return file
                except (FileNotFoundError, NotADirectoryError):
                    continue
                except OSError as error:
                    cause = f"cannot be read: {error.strerror}"
        raise KcottonError(
            f"{replace_control_characters(photos[0].path)} {cause}. Restore the file, or start "
            "kcotton review again with its current directory."
        )

    def get_state(self, queue: Queue | None = None, device: str = "") -> ReviewState:
        """Return the state for `device`. `queue` defaults to the first that has photos."""
        with self._lock:
            snapshot = self._store.read_snapshot()
            pending = self._list_pending_ids(snapshot)
            queue = queue or next((name for name in ("new", "doubts") if pending[name]), "new")
            photo_ids = self._lease_photos(device, queue, pending[queue], snapshot)
            labeled = {key: item for key, item in snapshot.decisions.items() if item.annotation}
            class_counts: Counter[str] = Counter()
            grade_counts: Counter[str | None] = Counter()
            for annotation, count in Counter(item.annotation for item in labeled.values()).items():
                assert annotation
                class_counts.update(dict.fromkeys(self._store.list_names(annotation), count))
                grade_counts[annotation.grade] += count
            guessed = [item for item in labeled.values() if item.rows[-1].guess]
            recent_matches = [
                self._is_guess_correct(rows[-1].guess, annotation, snapshot)
                for rows, annotation in guessed[-_RECENT_DECISION_COUNT:]
                if annotation
            ]
            return ReviewState(
                queue=queue,
                cards=[self._build_card(photo_id, snapshot) for photo_id in photo_ids],
                remaining={name: len(ids) for name, ids in pending.items()},
                classes=[
                    ClassEntry(name=name, count=class_counts[name], key_index=index)
                    for index, name in enumerate(snapshot.classes)
                    if name
                ],
                grades=[(name, grade_counts[name]) for name in self._schema.grades],
                healthy_name=self._schema.healthy_name,
                multi_label=self._schema.kind == "multi_label",
                labeled_count=len(labeled),
                recent_guesses=len(recent_matches),
                recent_correct=sum(recent_matches),
                last_decision=self._build_last_decision(device, snapshot),
                plots=[plot.compute_progress(labeled.keys()) for plot in self._plot_targets],
                table=str(self._table.file),
                is_sample=bool(self._plot_targets),
                next_step=self._next_step,
            )

    def get_card(self, card_id: str) -> Card:
        with self._lock:
            return self._build_card(card_id, self._store.read_snapshot())

    def get_gallery(
        self, is_skipped: bool, class_name: str, grade: str, offset: int, limit: int
    ) -> GalleryPage:
        """Return a page of skipped or labelled photos, newest first. "" disables a filter."""

        def is_match(annotation: Annotation | None) -> bool:
            if is_skipped or not annotation:
                return is_skipped and not annotation
            has_class = class_name in ("", *self._store.list_names(annotation))
            return has_class and grade in ("", annotation.grade)

        with self._lock:
            snapshot = self._store.read_snapshot()
            photo_ids = [
                photo_id
                for photo_id, decision in reversed(snapshot.decisions.items())
                if is_match(decision.annotation)
            ]
            cards = [self._build_card(key, snapshot) for key in photo_ids[offset : offset + limit]]
        return GalleryPage(cards=cards, total_count=len(photo_ids), offset=offset)

    def check_class(self, name: str) -> ClassCheck:
        """Validate `name`, and look for an existing class that equals or resembles it."""
        with self._lock:
            snapshot = self._store.read_snapshot()
            name = self._store.resolve_name(name, snapshot)
        classes = list(filter(None, snapshot.classes))
        similar = None if name in classes else find_similar_class(name, classes)
        return ClassCheck(name=name, exists=name in classes, similar=similar)

    def record_decision(
        self,
        card_id: str,
        label: str | None,
        grade: str | None = None,
        device: str = "",
        request_id: str = "",
        version: str | None = None,
    ) -> None:
        """Record or change the decision for all copies of the photo `card_id`.

        Args:
            card_id: The `id` of a `Card`.
            label: One class or, for a multi-label model, labels joined by semicolons.
            grade: One of the model's grades. If both are None, the photo is skipped.
            device: The client, which alone can undo the decision.
            request_id: A repeated call with the same non-empty value has no effect.
            version: The `version` of the card that the user saw. None replaces any version.
        """
        cells = None if label is None and grade is None else (label or "", grade or "")
        request = Event(kind="decision", request_id=request_id or uuid.uuid4().hex, device=device)
        with self._lock:
            guess = self._get_guess(card_id).text or ""
            if self._store.record_decision(card_id, cells, guess, request, version):
                self._leases.release(card_id)

    def rename_class(
        self, old_name: str, new_name: str, can_merge: bool, device: str = "", request_id: str = ""
    ) -> None:
        """Rename the class `old_name` or, if `can_merge`, merge it into the class `new_name`."""
        if self._plot_targets and old_name in self._model_classes:
            raise KcottonError(
                f"{old_name!r} is a class of the model that the survey checks, and cannot be "
                "renamed in a review of its sample."
            )
        request = Event(kind="rename", request_id=request_id or uuid.uuid4().hex, device=device)
        with self._lock:
            self._store.rename_class(old_name, new_name, can_merge, request)

    def undo(self, device: str, decision_id: str) -> Queue | None:
        """Revert `decision_id`. If its photo becomes undecided, lease it and return its queue."""
        with self._lock:
            photo_id = self._store.undo(device, decision_id)
            for queue, photo_ids in self._list_pending_ids(self._store.read_snapshot()).items():
                if photo_id and photo_id in photo_ids:
                    self._leases.prepend(device, queue, photo_id)
                    return None if queue == "skipped" else queue
        return None

    def _register_photo(self, files: list[Photo]) -> str:
        """Return the id of the photo whose copies are `files`, joining one that shares a digest."""
        digests = [photo.origin.digest for photo in files]
        photo_id = next(filter(None, map(self._id_by_digest.get, digests)), digests[0])
        known_files = self._files_by_id.setdefault(photo_id, [])
        known_files += [photo for photo in files if photo.origin.digest not in self._id_by_digest]
        self._id_by_digest |= {key: photo_id for key in digests if key not in self._id_by_digest}
        return photo_id

    def _list_pending_ids(self, snapshot: Snapshot) -> dict[Queue, dict[str, None]]:
        """Return each queue's photo ids, as ordered sets."""
        decisions = snapshot.decisions
        return {
            "new": {key: None for key in self._new_ids if key not in decisions},
            "doubts": {key: None for key in self._doubt_guesses if key not in decisions},
            "skipped": {key: None for key, item in decisions.items() if not item.annotation},
        }

    def _lease_photos(
        self, device: str, queue: Queue, pending_ids: Collection[str], snapshot: Snapshot
    ) -> list[str]:
        if queue != "new" or not self._selector:
            return self._leases.renew(device, queue, pending_ids, pending_ids)

        def get_labels() -> dict[str, str]:
            return {
                photo_id: self._schema.format_annotation(annotation) if annotation else ""
                for photo_id, (_, annotation) in snapshot.decisions.items()
            }

        photo_ids: list[str] = []
        for must_wait in (False, True):
            leased_ids = [key for key in self._leases.list_photo_ids(queue) if key in pending_ids]
            candidates = self._selector.list_candidates(
                pending_ids, leased_ids, get_labels, snapshot.renames, must_wait
            )
            if photo_ids := self._leases.renew(device, queue, pending_ids, candidates):
                break
        return photo_ids

    def _get_guess(self, photo_id: str) -> Guess:
        guesses = self._selector.guesses if self._selector else {}
        return self._doubt_guesses.get(photo_id) or guesses.get(photo_id, Guess())

    def _is_guess_correct(self, guess: str, annotation: Annotation, snapshot: Snapshot) -> bool:
        """Return whether the text `guess` has the labels of `annotation`, and its grade if any."""
        guess = rename_annotation(guess, self._schema, snapshot.renames)
        labels, grade = self._schema.parse_annotation(guess)
        return set(labels) == set(annotation.labels) and annotation.grade in (None, grade)

    def _build_card(self, photo_id: str, snapshot: Snapshot) -> Card:
        files, decision = self._store.get_files(photo_id), snapshot.decisions.get(photo_id)
        guess, card_decision = self._get_guess(photo_id), None
        if decision:
            annotation = decision.annotation
            guess = guess if guess.text else Guess(decision.rows[-1].guess)
            card_decision = CardDecision(
                labels=list(self._store.list_names(annotation)) if annotation else [],
                grade=annotation.grade if annotation else None,
                text=self._store.describe_annotation(annotation),
                is_skipped=not annotation,
            )

        def rename(text: str) -> str:
            return rename_annotation(text, self._schema, snapshot.renames)

        return Card(
            id=photo_id,
            files=[replace_control_characters(photo.path) for photo in files[:_MAX_LISTED_FILES]],
            copies=len(files),
            labels=sorted({rename(photo.label) for photo in files if photo.label}),
            guess=rename(guess.text) if guess.text else None,
            confidence=guess.confidence,
            plot=format_plot_name(files[0]) or None,
            version=decision.version if decision else "",
            decision=card_decision,
        )

    def _build_last_decision(self, device: str, snapshot: Snapshot) -> LastDecision | None:
        if not (event := self._store.find_last_event(device, snapshot)):
            return None
        if event.kind != "decision":
            template = "merged {} into {}" if event.kind == "merge" else "renamed {} to {}"
            text = template.format(event.old_name, event.new_name)
            return LastDecision(id=event.request_id, text=text, replaced_text=None, card=None)
        photo_id, replaced_text = snapshot.photo_id_by_timestamp[event.decided], None
        if rows := self._store.list_replaced_rows(event):
            replaced_text = self._store.describe_annotation(self._table.parse_row(rows[-1]))
        return LastDecision(
            id=event.request_id,
            text=self._store.describe_annotation(snapshot.decisions[photo_id].annotation),
            replaced_text=replaced_text,
            card=self._build_card(photo_id, snapshot),
        )
