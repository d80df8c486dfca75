import gzip

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from workers.workloads.tables import Hints, TableError, merge_ids, read_ratings


def triples(source, world_size=1, **hints):
    """Each row with its own ids, as the ranks know them once they have merged theirs."""
    shares = [read_ratings(source, rank, world_size, Hints(**hints)) for rank in range(world_size)]
    columns = []
    for coded in ([share.users for share in shares], [share.items for share in shares]):
        ids, places = merge_ids([part.ids for part in coded])
        ids = ids if isinstance(ids, list) else ids.tolist()
        assert ids == sorted(set(ids))
        columns.append([ids[code] for part, place in zip(coded, places, strict=True) for code in place[part.codes]])
    return list(zip(*columns, np.concatenate([share.values for share in shares]).tolist(), strict=True))


@pytest.fixture
def read(tmp_path):
    def read(content, world_size=1, **hints):
        (tmp_path / "ratings.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return triples(tmp_path / "ratings.csv", world_size, **hints)

    return read


NUMBERED = [(7, 31, 2.5), (12, 31, 4.0), (7, 1029, 1.0)]
SAVED_AS = {
    "clean": "7,31,2.5\n12,31,4\n7,1029,1\n",
    "header and timestamp": "userId,movieId,rating,timestamp\n7,31,2.5,12607\n12,31,4,12608\n7,1029,1,12609\n",
    "dates and gaps further on": "7,31,2.5,2020-01-02 10:00:00,\n12,31,4,,fine\n7,1029,1,2020-01-03 11:30:00,\n",
    "colons": "7::31::2.5::978300760\n12::31::4::978300761\n7::1029::1::978300762\n",
    "tabs": "7\t31\t2.5\n12\t31\t4\n7\t1029\t1",
    "aligned": "  7    31  2.5\n 12    31  4 \n  7  1029  1\n",
    "padding": "user, item, rating\n7, 31, 2.5\n12 , 31, 4\n 7, 1029, 1\n",
    "spreadsheet": "\ufeffRatings;;\r\n;;\r\nuser;item;rating\r\n7;31;2,5\r\n12;31;4\r\n;;\r\n7;1029;1\r\n",
    "quotes": '"7","31","2.5"\n"12", "31", "4"\n"7","1029","1"\n',
    "floats of pandas": "7.0,31.0,2.5\n12.0,31.0,4.0\n7.0,1029.0,1.0\n",
    "floats of NumPy": "".join("{:.18e} {:.18e} {:.18e}\n".format(*row) for row in NUMBERED),
    "floats in part": "7,31,2.5\n12,31,4\n7.0,1029.0,1\n",
    "gzip": gzip.compress(b"7,31,2.5\n12,31,4\n7,1029,1\n"),
}


@pytest.mark.parametrize("content", SAVED_AS.values(), ids=SAVED_AS)
@pytest.mark.parametrize("world_size", [1, 4])
def test_ratings_as_people_save_them_give_the_clean_result(read, content, world_size):
    assert read(content, world_size) == NUMBERED


@pytest.mark.parametrize(
    "content",
    [
        'Zoë,"Apollo 13, part 2",4\nNA,1.50,3\nbob,"6"" nails",5\n',
        'user\titem\trating\nZoë\tApollo 13, part 2\t4\nNA\t1.50\t3\nbob\t6" nails\t5\n',
        'Zoë  "Apollo 13, part 2"  4\nNA  1.50  3\nbob  "6"" nails"  5\n',
    ],
)
def test_ids_of_text_are_kept_as_written(read, content):
    assert read(content) == [("Zoë", "Apollo 13, part 2", 4), ("NA", "1.50", 3), ("bob", '6" nails', 5)]


@pytest.mark.parametrize("odd", ["007", "+7", "7.5", "0x7", "99999999999999999999"])
def test_one_id_that_is_no_plain_integer_makes_its_column_text_on_every_rank(read, odd):
    assert read(f"7,1,5\n8,2,4\n9,3,3\n{odd},4,2\n", 2) == [("7", 1, 5), ("8", 2, 4), ("9", 3, 3), (odd, 4, 2)]


def test_columns_pick_the_user_the_item_and_the_rating(read):
    assert read("stars,when,film,who\n4,May,b,a\n", columns="who,film,stars") == [("a", "b", 4)]


REFUSED = {
    "two columns": ("1,2\n3,4\n", "too few columns for a user, an item and a rating"),
    "word for a rating": ("u,i,r\n1,2,3\n1,3,good\n", r"line 3, column 2 \(r\): 'good' is not a number; .*--columns"),
    "no id": ("1,2,3\n1, ,4\n", "line 2, column 1: the cell is empty"),
    "short row": ("1,2,3,9\n1,4,9\n1,5,3,9\n", "line 2, column 3: .* has 3 cells"),
    "first rating missing": ("ann,up,\nbob,up,4\n", "line 1, column 2.*--skip 0"),
    "first id like a comment": ("#ann,up,3\nbob,up,4\n", "line 1, column 2.*--skip 0"),
    "first id spans lines": ('u,i,r\n"ann\nlee",up,3\nbob,up,4\n', "line 2: a quote is not closed"),
    "size of a matrix": ("%%MatrixMarket matrix\n3 3 2\n1 1 4\n2 2 5\n", "line 2 is the size .*--skip 2"),
    "other order": ("itemId,userId,rating\n1,2,3\n", "'userId' in column 1, not 0; --columns"),
    "time for a rating": ("u,i,timestamp,score\n1,2,964982703,4\n", "'timestamp' in column 2, .*--columns"),
    "totals": ("u,i,r\r\n1,2,3\r\n2,2,4\r\n\r\nTotal,2,7\r\n,,\r\n\r\n", "line 5, column 0: with 'Total' .*remove it"),
    "numbered header": ("0,1,2\n5,6,4\n7,6,3\n", "--skip 1 for a header"),
    "shuffled index of pandas": (",u,i,r,t\n9,1,2,3,0\n4,1,3,3,0\n", "numbers the rows; .*--columns 1-3$"),
    "legacy encoding": ("Müller,a,1\nMöller,a,2\n".encode("cp1252"), "line 1, column 0: .* is not UTF-8"),
}


@pytest.mark.parametrize(("content", "message"), REFUSED.values(), ids=REFUSED)
def test_bad_ratings_are_refused_with_their_place(read, content, message):
    with pytest.raises(TableError, match=rf"ratings\.csv: .*{message}"):
        read(content)


def test_an_id_that_looks_like_a_comment_is_read_as_advised(read):
    assert read("#ann,up,3\nbob,up,4\n", skip=0) == [("#ann", "up", 3), ("bob", "up", 4)]


def test_an_array_of_floats_has_whole_ids_or_is_refused(tmp_path):
    np.save(tmp_path / "ratings.npy", np.array(NUMBERED))
    assert repr(triples(tmp_path / "ratings.npy", 2)) == repr(NUMBERED)
    np.save(tmp_path / "ratings.npy", np.array([(1, 2, 3), (1, 2**24 + 1, 3)], np.float32))
    with pytest.raises(TableError, match=r"row 1, column 1: .* is not an id"):
        triples(tmp_path / "ratings.npy")


@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_parquet_shards_agree_on_ids_whatever_type_each_stores_them_in(tmp_path, world_size):
    when = pa.array([0, 1], pa.timestamp("s"))
    for name, users in {"a": pa.array([7, 8], pa.uint8()), "b": pa.array(["007", "7"]).dictionary_encode()}.items():
        pq.write_table(pa.table({"user": users, "item": [5, 6], "stars": [1, 2], "when": when}), tmp_path / name)
    assert triples(tmp_path, world_size) == [("7", 5, 1), ("8", 6, 2), ("007", 5, 1), ("7", 6, 2)]


def test_ids_are_coded_alike_throughout_a_long_file(read):
    rows = [(f"u{row * 7919 % 5003}", row // 3, row % 5) for row in range(5, 120_000)]
    assert read("".join("{},{},{}\n".format(*row) for row in rows), 2) == rows


def test_real_ratings_are_those_that_numpy_reads(real_data):
    path = real_data / "ml-latest-small-ratings.csv"
    assert np.array_equal(triples(path, 3), np.loadtxt(path, delimiter=",", skiprows=1, usecols=range(3)))
