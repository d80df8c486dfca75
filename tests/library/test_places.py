from dataclasses import replace

from closeranks.messages.job import Place
from closeranks.places import locate, sees


def test_a_path_alone_is_seen_wherever_it_exists(tmp_path):
    assert sees(Place(str(tmp_path)))
    assert not sees(Place(str(tmp_path / "missing")))


def test_a_folder_of_the_same_name_or_on_a_clone_of_the_machine_is_another_folder(tmp_path):
    place = locate(tmp_path)
    assert sees(place)
    assert not sees(replace(place, inode=place.inode + 1))
    assert not sees(replace(place, host="a-clone"))
    assert sees(replace(place, host=None))
