"""Takes a rank's output folder back to the checkpoint that a replacement starts from.

The journal undoes what was made, rewritten, renamed or removed, and `appends` what was appended.

What stands between a checkpoint and the next call may end the old step, which no replay repeats, or begin the new one,
which it does. So what was appended there is put back if the replacement reaches its first call without having written.

A replacement runs the program from the top, and so empties or removes what its predecessor has filled. Such a file is
set aside just before, and returns at `load_checkpoint` or, if it was opened after that, at the first call. A
replacement that starts from the last checkpoint may read, rename or remove its files before any call, so they return
then too: as its predecessor had them at that point, if that got so far.
"""

from __future__ import annotations

import contextlib
import os
import stat
import sys
import threading
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from closeranks.runtime.outputs.appends import Appends
from closeranks.runtime.outputs.aside import OUTPUTS, Aside, return_set_aside
from closeranks.runtime.outputs.deeds import EVENTS, Deed, Verb, audit_torch_save, deed_of
from closeranks.runtime.outputs.journal import AT_CHECKPOINT, AT_FIRST_CALL, LATER, REMOVED, Journal
from closeranks.runtime.outputs.loans import Loans
from closeranks.runtime.outputs.open_files import Buffers, descriptors_of, seek_to_end
from closeranks.runtime.outputs.paths import below, clear, is_folder
from closeranks.runtime.outputs.removals import Removals
from closeranks.runtime.outputs.repeats import start_of_repeats
from closeranks.runtime.outputs.undoing import Undone, go_back
from closeranks.runtime.reads import own_work

# Their writers have a state of their own, so a new one cannot go on where another has stopped.
_PACKED = (".gz", ".tgz", ".bz2", ".xz", ".zst", ".zip", ".npz", ".tar", ".parquet")
_REMOVING = (Verb.REMOVE, Verb.REMOVE_FOLDER, Verb.REMOVE_TREE)


class OutputFolder:
    _loans: Loans  # these three are of the version that it begins with
    _undone: Undone
    _removals: Removals

    def __init__(self, rank_folder: Path, notify: Callable[[str], None]) -> None:
        self.path, self._notify = rank_folder / OUTPUTS, notify
        self._journal, self._appends = Journal(rank_folder), Appends(rank_folder)
        self._aside, self._buffers, self._real_path = Aside(rank_folder), Buffers(), os.path.realpath(self.path)
        self._trainer = (os.getpid(), threading.get_ident())
        self._rotated: set[str] = set()  # the names that growing files have had
        self._doubtful: dict[str, bytes] = {}
        self._opened: set[str] = set()  # since the last checkpoint
        self._in_setup = self._returning = False  # a replacement: before load_checkpoint; before its first call
        self.watching = False

    def watch(self) -> None:
        self.watching = True
        sys.addaudithook(self._on_event)
        audit_torch_save()
        self._loans.excuse_folders()

    @own_work()
    def begin(self, version: int, replays: bool = False) -> None:
        """At `init`, with the version that `load_checkpoint` will give."""
        return_set_aside(folder := self.path.parent)
        if not (plan := go_back(folder, version)).is_whole:
            self._notify(f"Some output files of version {version} are no longer kept, so the replay finds later ones.")
        self._journal.take_over(version)
        self._loans, self._undone = Loans(folder, plan, version > 0), Undone(folder)
        self._removals = Removals(folder, version)
        sizes = {name: self._appends.size_of(name) for name in plan.stamps}  # they are as they were already
        cuts = self._appends.cut_back(version, sizes | dict.fromkeys(plan.gone, 0), replays)
        for name in cuts.keys() & self._loans.made:
            if not self._appends.size_of(name):
                (self.path / name).unlink()  # a header is often written only to a new file
        if version:
            self._doubtful, self._in_setup, self._returning = cuts, True, True

    @own_work()
    def on_level(self) -> None:
        self._appends.settle_cuts()

    @own_work()
    def on_load(self) -> None:
        """The program goes on from our checkpoints, so a retry writes again all that is undone."""
        self._journal.start()
        self._removals.end_setup()
        self._settle()

    def _settle(self) -> None:
        self._trainer = (os.getpid(), threading.get_ident())
        if self._appends.seams is not None:
            self.on_level()
            self.drop_repeats()
            self._appends.seams = None
            if self._appends.sizes:
                self._appends.note()

    @own_work()
    def drop_repeats(self, names: Collection[str] = ()) -> None:
        """In those files, or in all."""
        known = self._appends.seams or {}
        if seamed := {name: known[name] for name in names or [*known] if name in known}:
            self._flush()
        for name, seams in seamed.items():
            with contextlib.suppress(OSError):
                if (start := start_of_repeats(self.path / name, seams)) is not None:
                    self._aside.copy_in(name, self.path / name, left_out=range(start, seams[-1]))
                    self._appends.forget_seams(name)

    @own_work()
    def end_setup(self, version: int) -> None:
        """Undo what the lines before `load_checkpoint` have done again."""
        self._flush()
        self._in_setup = False
        self._aside.undo_setup()
        self._appends.cut_back(version, dict.fromkeys(self._loans.gone, 0))
        self._loans.lend()

    @own_work()
    def mark(self, version: int, copied: int, stored: int) -> None:
        """Call before the checkpoint that leads to `version`, since a death may follow it at once."""
        appends = self._appends
        if self._in_setup:  # the program never loads its checkpoint, so it has started over
            self._aside.forget()
            self._doubtful, self._in_setup = {}, False
            self._end_return()
        self._settle()
        self._undone.give_back(version)
        if self.watching:
            audit_torch_save()
        held, self._opened = self._flush(), set()
        if begun := [name for name in held if name not in appends.sizes]:
            appends.note(dict.fromkeys(begun, 0))
        appends.moment = [version, AT_CHECKPOINT]
        self._journal.thin_out(copied, stored)
        appends.note_checkpoint()

    @own_work()
    def mark_first_call(self, version: int) -> None:
        appends = self._appends
        if appends.moment != [version, AT_CHECKPOINT]:
            return
        appends.moment = [version, AT_FIRST_CALL]
        if self._returning:
            self._end_return()
        if appends.sizes:
            self._buffers.flush()
            appends.note(appends.changes())
        appends.moment = [version, LATER]

    def _end_return(self) -> None:
        self._flush()
        self._returning = False
        self._loans.end()
        for name in [*self._aside.names, *self._doubtful]:
            self._make_whole(name)

    def _make_whole(self, name: str, with_doubtful: bool = True) -> None:
        self._aside.join(name)
        cut = with_doubtful and self._doubtful.pop(name, b"")
        if cut and self._appends.size_of(name) == self._appends.sizes[name]:
            with (self.path / name).open("ab") as file:
                file.write(cut)
            seek_to_end(self.path / name)

    def _flush(self) -> set[str]:
        """Returns the files that have been opened since the last checkpoint, and are open still."""
        held = descriptors_of([self.path / name for name in list(self._opened)])
        if held:
            self._buffers.find([fd for fds in held.values() for fd in fds])
        self._buffers.flush()
        return {str(path.relative_to(self.path)) for path in held}

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in EVENTS and not own_work.going_on:
            with contextlib.suppress(OSError):  # an error here would be taken for one of the program's call
                if deed := deed_of(event, arguments, str(self.path)):
                    with own_work():
                        self._before(deed)

    def _before(self, deed: Deed) -> None:
        verb, name, new_name = deed
        if os.getpid() != self._trainer[0]:  # a fork, which does not know how far the rank has come
            if name and verb in _REMOVING:
                self._let_remove(name, verb, None)
            return
        if self._in_setup:
            self._aside.take_stock()
        if verb is Verb.RENAME or name is None:
            self._before_renaming(name, new_name)
        elif verb in _REMOVING:
            self._before_removing(name, verb)
        elif verb is Verb.LINK:
            self._make_way(name)
            self._keep(name)
        elif verb is Verb.MAKE:
            if not os.path.lexists(self.path / name):
                self._keep(name)
        elif verb is Verb.TOUCH:  # or the journal would take it for written unseen
            if name not in self._appends.sizes and name not in self._loans.lent and (self.path / name).is_file():
                self._keep(name)
        elif verb is Verb.READ:
            self._appends.wake(name)  # "r+" reads too
            self._before_use(name)
        elif not (self.path / name).is_dir():
            self._before_writing(name, verb)

    def _keep(self, name: str, went: str | None = None, is_open: bool = False) -> None:
        """No replay would repeat what another thread saves of an earlier step, or what is done about an exception."""
        self._undone.forgo(name)
        self._appends.wake(name)
        if self._in_setup or not self._is_inside(name):
            return
        is_calm = isinstance(sys.exc_info()[1], OSError | None)  # making folders and moving files involve these
        if name in self._rotated or (is_calm and threading.get_ident() == self._trainer[1]):
            grows = name in self._rotated or name in self._appends.sizes
            self._journal.note(self._appends.moment, name, went, grows, is_open)

    def _is_inside(self, name: str) -> bool:
        """A symbolic link may lead to a folder that others share."""
        return "/" not in name or (self.path / name).parent.resolve().is_relative_to(self._real_path)

    def _before_writing(self, name: str, verb: Verb) -> None:
        path, appends = self.path / name, self._appends
        self._opened.add(name)
        appends.wake(name)
        self._loans.call_in(name)
        if name not in appends.sizes:
            self._loans.gone.pop(name, None)
        if verb is Verb.CREATE:
            self._make_way(name)
        if verb is Verb.EMPTY:
            self._before_emptying(name)
        elif verb is Verb.APPEND and name not in appends.sizes:
            appends.note({name: appends.size_of(name)})
        if name in self._aside.names:
            return
        if not path.exists():
            self._keep(name)
        elif verb is Verb.EMPTY and os.access(path, os.W_OK) and not descriptors_of([path]):
            self._keep(name, is_open=bool(descriptors_of([path], readers_too=True)))
            if stat.S_ISREG((status := path.lstat()).st_mode) and status.st_nlink > 1:
                path.unlink()  # the program gets a new file, and the journal keeps the old one
                path.touch()
                path.chmod(status.st_mode)

    def _before_emptying(self, name: str) -> None:
        appends = self._appends
        appends.forget_seams(name)
        grows, is_filled = appends.grows(name), appends.size_of(name) > 0
        if not (self._in_setup or (self._returning and grows)):
            if grows and appends.moment[0] and is_filled:
                appends.note(rewritten=[name])
        elif name.endswith(_PACKED):
            if grows and is_filled:
                self._notify(f"{name} lacks the steps before a replacement, which can go on only with a plain file.")
        elif is_filled and not (self.path / name).is_symlink():
            (self._make_way if self._is_inside(name) else self._aside.put)(name)

    def _make_way(self, name: str) -> None:
        """The name was free when the predecessor came to this line."""
        self._loans.call_in(name)
        if self._in_setup:
            self._aside.put_inherited(name)
        elif self._returning and self._appends.grows(name):
            self._aside.put(name)
        elif name in self._loans.made:
            self._loans.made.remove(name)
            clear(self.path / name)

    def _before_removing(self, name: str, verb: Verb) -> None:
        path = self.path / name
        if verb is Verb.REMOVE and is_folder(path):
            return
        was_there = os.path.lexists(path)
        if self._in_setup:
            self._aside.put_inherited(name)
        else:
            for each in below(self.path, name) if verb is Verb.REMOVE_TREE else [name]:
                self._before_going(each, REMOVED)
        is_in_step = self._journal.is_started and not self._in_setup
        self._let_remove(name, verb, self._appends.moment[0] if is_in_step else None, was_there)

    def _let_remove(self, name: str, verb: Verb, version: int | None, was_there: bool = False) -> None:
        if not os.path.lexists(path := self.path / name):
            if not (was_there or self._removals.is_excused(name)):
                return
            path.parent.mkdir(parents=True, exist_ok=True)
            (path.touch if verb is Verb.REMOVE else path.mkdir)()
        self._removals.note(version, name)

    def _before_renaming(self, name: str | None, new_name: str | None) -> None:
        if name == new_name:
            return
        if new_name is not None and (self._in_setup or is_folder(self.path / new_name)):
            self._make_way(new_name)
        if name is None:
            self._before_replacing(new_name)
        elif self._in_setup:
            self._aside.stand_in(name, new_name)
        else:
            for each in below(self.path, name):
                target = new_name and new_name + each.removeprefix(name)
                self._loans.call_in(each)  # renaming a link to another link of the same file would do nothing
                self._before_going(each, target or REMOVED)
                self._before_replacing(target)

    def _before_replacing(self, name: str | None) -> None:
        if name is not None and not self._in_setup:
            self._loans.call_in(name)
            self._loans.gone.pop(name, None)
            self._keep(name)

    def _before_going(self, name: str, went: str) -> None:
        self._before_use(name, went)
        self._appends.forget_seams(name)
        if name in self._rotated or self._appends.grows(name):
            self._rotated |= {name, went}
        self._keep(name, went)

    def _before_use(self, name: str, went: str | None = None) -> None:
        """It is about to be read or, with `went`, to be renamed or removed."""
        if self._in_setup:
            return
        self.drop_repeats([name])
        if not self._returning:
            return
        loans, is_missing = self._loans, not os.path.lexists(self.path / name)
        gone, is_final = loans.gone.get(name), went is not None or is_missing  # a reader may yet write that part again
        with contextlib.suppress(OSError):
            if name in loans.lent:
                if went is not None:
                    del loans.lent[name], loans.gone[name]
            elif gone and (went == gone.went or name in self._appends.sizes or is_missing):
                self._flush()
                self._doubtful.pop(name, None)
                self._aside.copy_in(name, loans.links / loans.gone.pop(name).link)  # the link is the renamed file too
            elif name in self._aside.names or (name in self._doubtful and is_final):
                self._flush()
                self._make_whole(name, with_doubtful=is_final)
