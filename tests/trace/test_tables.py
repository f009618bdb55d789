from hypothesis import given, strategies as st

from cudaviz.trace.columns import conform
from cudaviz.trace.tables import join_rows

PLACES = st.tuples(st.sampled_from([None, "a.py", "b.py"]), st.sampled_from([None, 0, 1, 2]))


@given(st.lists(st.lists(PLACES, max_size=6), min_size=1, max_size=4))
def test_a_later_row_replaces_an_earlier_one_unless_its_key_has_a_null(batches):
    pieces = [
        [dict(file=file, line=line, text=f"{b}.{r}") for r, (file, line) in enumerate(batch)]
        for b, batch in enumerate(batches)
    ]
    rows = [row for piece in pieces for row in piece]
    places = [place for batch in batches for place in batch]
    kept = [i for i, place in enumerate(places) if None in place or place not in places[i + 1 :]]

    joined = join_rows("sources", [conform("sources", piece) for piece in pieces])
    assert joined.to_pylist() == [rows[i] for i in kept]
