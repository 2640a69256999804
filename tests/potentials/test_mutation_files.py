"""Tests of reading mutation files in the formats that users and other programs write."""

import warnings

import pytest
from helpers.peptides import build_helix, read_structure_file, write_pdb_or_skip
from hypothesis import assume, example, given
from hypothesis import strategies as st

import tevol
from tevol.potentials.mutation_parsing import SiteLookup, Substitution, read_mutations

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
# The mutants B:L4A and B:A5G+B:E6K, as (site index, residue code). Chain B starts at site index 13.
EXPECTED_MUTANTS = [[Substitution(16, 0)], [Substitution(17, 5), Substitution(18, 8)]]


@pytest.fixture(scope="module")
def site_lookup(tmp_path_factory):
    """Index a dimer of 13-residue helices, with chain A numbered from 101 and chain B from 1."""
    atoms = [atom._replace(number=atom.number + 100) for atom in build_helix()]
    atoms += build_helix(chain="B", shift=(0, 0, 9))
    path = write_pdb_or_skip(tmp_path_factory.mktemp("dimer") / "dimer.pdb", atoms)
    return SiteLookup(read_structure_file(path).protein)


@pytest.fixture
def read_mutants(tmp_path, site_lookup):
    """Return a function that writes `text` to a file, and reads its mutants as substitutions."""

    def write_and_read_mutants(text, file_name="list.txt"):
        path = write_pdb_or_skip(tmp_path / file_name, text)
        return site_lookup.find_substitutions(read_mutations(path, site_lookup))

    return write_and_read_mutants


@pytest.mark.parametrize(
    "text",
    [
        "B:L4A\nB:A5G+B:E6K\n",
        "\ufeffMy mutations\r\n\r\nB:L4A # buried\r\nB:A5G + B:E6K\r\n",
        "B:L4A\t-1.2\nB:A5G+B:E6K\t0.4\n",
        'Mutations of a helix\n\nddG,Mutation\n"1,5",B:L4A\n,\n2,"B:A5G,B:E6K"\n',
        "CHAIN;MUTATION;note\nB;L4A;core, buried\nB;A5G+E6K;\n",
        "mutation\nB:L4A\nB:A5G+B:E6K\n",
        "mutant,chain_id\nL4A,B\nA5G:E6K,B\n",
        "aa_substitutions,n_aa_substitutions,score\nL4A,1,-0.8\nA5G E6K,2,-1.9\n",
        "score,any heading\n-0.8,L4A\n-1.9,A5G E6K\n",
        "p.(Leu4Ala)\np.(Ala5Gly;Glu6Lys)\n",
        "NP_000001.1:p.Leu4Ala\nNP_000001.1(GENE):p.[(Ala5Gly;Glu6Lys)]\n",
        "B:p.Leu4Ala\nB:p.[(Ala5Gly);(Glu6Lys)]\n",
        "accession,hgvs_nt,hgvs_pro\nurn:x#1,NA,p.Leu4Ala\nurn:x#2,NA,p.[Ala5Gly;Glu6Lys]\n",
        "LB4A;\nAB5G,EB6K;\n",
        "total 3\n1\nL 17 A\n2\nA 18 G  # pose numbers\n\nE 19 K\n",
        'mutation,note\nL4A,"core\nW9A,twice"\n"A5G\nE6K",\n',
        'mutation\tnote\nL4A\t"an unclosed quote\nA5G+E6K\t"x" y\n',
    ],
)
def test_read_mutations_returns_same_mutants_for_every_file_format(read_mutants, text):
    assert read_mutants(text) == EXPECTED_MUTANTS


@given(
    st.lists(
        st.sampled_from(["L4A", "B:A5G", "E-6K", "B:", "+", "\n", "\n", "A", "4", " ", ":"]),
        min_size=1,
        max_size=8,
    ).map("".join)
)
@example("\nL4A\n\nB:A5G+E-6K\n")
@example("L4A+\nB:A5G")
@example("L4AE-6K")
def test_trailing_comment_does_not_change_labels_or_error(tmp_path_factory, site_lookup, text):
    """A comment disables the fast path for normalized lists, so this compares the two parsers."""
    assume(text.strip())
    path = tmp_path_factory.getbasetemp() / "commented.txt"
    outcomes = []
    for suffix in ("", "\n# comment"):
        path.write_text(text + suffix)
        try:
            with warnings.catch_warnings(record=True, action="always") as caught_warnings:
                outcomes.append((read_mutations(path, site_lookup), len(caught_warnings)))
        except tevol.InputError as error:
            outcomes.append(str(error))
    assert outcomes[0] == outcomes[1]


def test_read_mutations_parses_each_ddgun_line_as_one_mutant(read_mutants):
    assert read_mutants("L4A\nA5G,E6K\n", "helix.muts") == EXPECTED_MUTANTS


@pytest.mark.parametrize(
    "text",
    [
        "pdb\tchain\tposition\twild_type\tmutant\n1x\tB\t4.0\tL\tA\n",
        "protein_name,chain,position,wild_type,mutation,ddG\nRNase A,B,4,L,A,1.2\n",
    ],
)
def test_read_mutations_joins_wild_type_position_and_mutant_columns(read_mutants, text):
    assert read_mutants(text) == EXPECTED_MUTANTS[:1]


@pytest.mark.parametrize(
    ("text", "message_pattern"),
    [
        ("B:L4A, B:A5G/B:E6K", "separate mutants.*line 1"),
        ("Mutations of a helix\nB:L4A B:A5G+B:E6K\n", "separate mutants.*line 2"),
        ("My list, all\nL4A,A5G+E6K\n", "separate mutants.*line 2"),
        ("7A,0.5\nL4A,1\nA5G+E6K,2\n", "line 1: '7A,0.5'"),
        ("Leu 7 Ala\nL4A\nA5G+E6K\n", "line 1: 'Leu 7 Ala'"),
    ],
)
def test_read_mutations_warns_with_line_number_for_multi_mutant_or_skipped_line(
    read_mutants, text, message_pattern
):
    with pytest.warns(UserWarning, match=message_pattern):
        assert read_mutants(text) == EXPECTED_MUTANTS


def test_read_mutations_returns_every_mutant_of_very_long_line(read_mutants):
    with pytest.warns(UserWarning, match="separate mutants"):
        assert len(read_mutants("B:L4A   " * 17_000)) == 17_000


@pytest.mark.parametrize(
    ("text", "message_pattern"),
    [
        ("L4A\nA5\n", "line 2: 'A5'"),
        ("L4A\n5\n", "line 2: '5'"),
        ("B L4A\n", "line 1: 'B'"),
        ("notes\n", "no mutation.*wild_type"),
        ("L4\nA5G\n", "line 1: 'L4'"),
        ("NP_000001.1:p.Leu4del\nA5G\n", "line 1: 'p.Leu4del'|del is not"),
        ("p.[Leu4Ala];[Ala5Gly]\n", r"line 1: '\[Ala5Gly\]'"),
        ("p.[Leu4Ala(;)Ala5Gly]\n", "line 1"),
        ("mutation,ddG\nWT,0\nL4A,1\n", "line 2: 'WT'"),
        ("chain,mutation\nB,A:L4A\n", "not in the row's chain"),
        ('mutation,note\nL4A,"a\nb"\n,2\n', "line 4"),
        ("total 1\n1\nL 5 A\n", "line 3: .*residue 5 .* A:A105, not L"),
        ("total 1\n1\nL 27 A\n", "line 3: .*residue 27"),
        ("total 2\n2\nL 4 A\n", "line 2: .*Rosetta"),
        ("total 3\n1\nL 4 A\n", "total 3"),
    ],
)
def test_invalid_mutation_file_error_names_line_or_cause(read_mutants, text, message_pattern):
    with pytest.raises(tevol.InputError, match=message_pattern):
        read_mutants(text)
