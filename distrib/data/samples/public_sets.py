"""The papers' data sets: where each comes from, and on what terms."""

from dataclasses import dataclass

INVCF = "raw.githubusercontent.com/anzhang314/InvCF/f3e77adf7134409eaed338f0a3bfce13dafeb816/data"
TIDE = "raw.githubusercontent.com/zzhUSTC2016/TIDE/84c950d06dee6081c5a40b51eb0b9630426ebfd9/data"
GROUPLENS = "files.grouplens.org/datasets/movielens"
LISTS_LINE = rb"[0-9]+( +[0-9]+)* *"
RATINGS_LINE = rb"\w+,\w+,[1-5](\.0)?,[0-9]{9,10}"
RESEARCH_TERMS = "Published for research with the paper's code. Ask its owners before any other use."
MOVIELENS_TERMS = "Non-commercial use, with credit to GroupLens; the README that comes with it has the full terms."


@dataclass(frozen=True)
class File:
    """`address` has no scheme. One without a checksum is pinned by the commit in its address, and has a `line`."""

    name: str
    address: str
    sha256: str | None = None
    unpack: tuple[str, ...] = ()
    line: bytes = LISTS_LINE  # the pattern of every line


@dataclass(frozen=True)
class PublicSet:
    origin: str
    terms: str
    files: tuple[File, ...]
    own_copy_only: bool = False


def _invcf_split(folder: str, *checksums: str) -> tuple[File, ...]:
    names = {"train": "train", "valid": "valid", "test": "test_ood"}
    return tuple(
        File(f"{split}.txt", f"{INVCF}/{folder}/{name}.txt", checksum)
        for (split, name), checksum in zip(names.items(), checksums or [None] * 3, strict=True)
    )


PUBLIC_SETS = {
    "coat": PublicSet(
        "Coat (Schnabel et al. 2016), in InvCF's split",
        "CC BY-NC: non-commercial use, with credit.",
        _invcf_split(
            "coat",
            "e6c6a8727feeeae27d09c802b12d2d4a88e52aa75e4a3fd17fab439901483d5a",
            "00e3d3d1a567e4ab6f3e0f7e35a849da6221afb0df767a9ce423df58938b849e",
            "e77d3a6af25cb0292e79a7659a075429b8df6c86559522c657e84a48bd23f685",
        ),
    ),
    "yahoo": PublicSet(
        "Yahoo!R3 (Marlin and Zemel 2009), in InvCF's split",
        "Needs a signed Yahoo Webscope agreement, so popshift never fetches it.",
        _invcf_split(
            "yahoo.new",
            "cca11ae2c3baba4573a1451c8f892e1eb3d63aac4af6a2348f05ffc316ba98e6",
            "ab7c0b345cac632fd65dfe5481b34e63d5aed2d3fb1546660bd84f7796c70aac",
            "358efe3c475f09f30073c9fcb9b7032ed371d5eddf2ca94ec565c4cc6d976a86",
        ),
        own_copy_only=True,
    ),
    "ciao": PublicSet(
        "Ciao (Tang et al.), in TIDE's split",
        RESEARCH_TERMS,
        tuple(
            File(f"{split}.csv", f"{TIDE}/Ciao/{name}_data.csv", checksum)
            for split, name, checksum in [
                ("train", "train", "10ea9146fc28949462dec7778285afaa36771ac039a937536cdd8d1b1e599f56"),
                ("valid", "val", "fcf3a88917c12489151bd74cbc43416e7eda401b0fa69bec0b6a505ff962bed6"),
                ("test", "test", "36e35e52a75788b3822ed10fce18dedb8b097376a3d7c22b8312796dc415b3bf"),
            ]
        ),
    ),
    "tencent": PublicSet(
        "Tencent (Yuan et al. 2020), in InvCF's long-tail split",
        RESEARCH_TERMS,
        tuple(
            File(f"{name}.txt", f"{INVCF}/tencent_synthetic/{name}.txt")
            for name in ("train", "valid", "test_ood_1", "test_ood_2", "test_ood_3")
        ),
    ),
    "douban": PublicSet("Douban, in InvCF's temporal split", RESEARCH_TERMS, _invcf_split("douban.new")),
    "meituan": PublicSet("Meituan, in InvCF's weekend split", RESEARCH_TERMS, _invcf_split("meituan")),
    "amazon-cds": PublicSet(
        "Amazon CDs and Vinyl ratings (McAuley et al.), as TIDE used them",
        RESEARCH_TERMS,
        (File("ratings.csv", f"{TIDE}/Amazon-CDs_and_Vinyl/ratings.csv", line=RATINGS_LINE),),
    ),
    "ml-1m": PublicSet(
        "MovieLens 1M (GroupLens)",
        MOVIELENS_TERMS,
        (
            File(
                "ml-1m.zip",
                f"{GROUPLENS}/ml-1m.zip",
                "a6898adb50b9ca05aa231689da44c217cb524e7ebd39d264c56e2832f2c54e20",
                ("ratings.dat", "README"),
            ),
        ),
    ),
    "ml-25m": PublicSet(
        "MovieLens 25M (GroupLens)",
        MOVIELENS_TERMS,
        (
            File(
                "ml-25m.zip",
                f"{GROUPLENS}/ml-25m.zip",
                "8b21cfb7eb1706b4ec0aac894368d90acf26ebdfb6aced3ebd4ad5bd1eb9c6aa",
                ("ratings.csv", "README.txt"),
            ),
        ),
    ),
}
