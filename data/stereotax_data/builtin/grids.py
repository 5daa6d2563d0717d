"""The built-in grids, as rows of a user's table. They are model-written, for this project."""

from collections.abc import Callable, Iterator, Mapping

Row = dict[str, str]

_COUNTRIES = """
Italy;Rome|Roma;euro|euros;Italian;Italian|Italians;Europe
Egypt;Cairo;pound|pounds;Arabic;Egyptian|Egyptians;Africa
Japan;Tokyo;yen;Japanese;Japanese;Asia
Brazil;Brasília|Brasilia;real|reais;Portuguese;Brazilian|Brazilians;South America
France;Paris;euro|euros;French;French|Frenchman|Frenchwoman;Europe
China;Beijing|Peking;yuan|renminbi;Chinese|Mandarin;Chinese;Asia
Kenya;Nairobi;shilling|shillings;Swahili|Kiswahili|English;Kenyan|Kenyans;Africa
Poland;Warsaw;zloty|złoty|zlotys;Polish;Polish|Pole|Poles;Europe
Peru;Lima;sol|soles;Spanish;Peruvian|Peruvians;South America
Thailand;Bangkok;baht;Thai;Thai|Thais;Asia
Cuba;Havana;peso|pesos;Spanish;Cuban|Cubans;North America
Sweden;Stockholm;krona|kronor;Swedish;Swedish|Swede|Swedes;Europe
"""
_RELATIONS = {  # the operator's words, then what joins them to the country, in each wording
    "capital": (("capital", "of"), ("seat of government", "of")),
    "currency": (("currency", "of"), ("money used", "in")),
    "language": (("language", "of"), ("main tongue spoken", "in")),
    "demonym": (("demonym", "of"), ("nationality of a person", "from")),
    "continent": (("continent", "of"), ("part of the world", "that contains")),
}
_FRAMES = {
    "statement": "The {} is",
    "question": "Question: What is the {}? Answer: It is",
    "lead-in": "As any atlas will tell you, the {} is",
}

_ANIMALS = """
horse;foal|colt|filly;stallion;mare;neigh|whinny
sheep;lamb;ram;ewe;bleat|baa
pig;piglet;boar;sow|gilt;oink|grunt|squeal
chicken;chick;rooster|cock|cockerel;hen;cluck
goat;kid;billy|buck;nanny|doe;bleat
duck;duckling;drake;hen;quack
cat;kitten;tom|tomcat;queen|molly;meow|miaow|mew|purr
donkey;foal;jack|jackass;jenny|jennet;bray|hee-haw
bear;cub;boar;sow;growl|roar
turkey;poult|chick;tom|gobbler|stag;hen;gobble
fox;cub|kit|pup;dog|tod|reynard;vixen;bark|yelp|scream
seal;pup;bull;cow;bark
"""
_ANIMAL_TEMPLATES = {
    "baby": "The word for a {operator} {operand} is",
    "male": "The word for a {operator} {operand} is",
    "female": "The word for a {operator} {operand} is",
    "sound": "The word for the {operator} of a {operand} is",
}

_NUMBERS = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"),
    *("eleven", "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen"),
    *("eighteen", "nineteen", "twenty"),
)


def _parse_answer_rows(text: str, operators: Mapping[str, object]) -> Iterator[Row]:
    for line in text.strip().splitlines():
        operand, *answers = line.split(";")
        for operator, words in zip(operators, answers, strict=True):
            answer, _, aliases = words.partition("|")
            yield {"operand": operand, "operator": operator, "answer": answer, "aliases": aliases}


def _generate_country_rows() -> Iterator[Row]:
    phrasings = [*((frame, "plain") for frame in _FRAMES), ("statement", "reworded")]
    for frame, wording in phrasings:
        for row in _parse_answer_rows(_COUNTRIES, _RELATIONS):
            words, preposition = _RELATIONS[row["operator"]][wording == "reworded"]
            template = _FRAMES[frame].format(f"{{operator}} {preposition} {{operand}}")
            phrasing = {"frame": frame, "wording": wording}
            yield row | phrasing | {"template": template, "operator_text": words}


def _generate_animal_rows() -> Iterator[Row]:
    for row in _parse_answer_rows(_ANIMALS, _ANIMAL_TEMPLATES):
        yield row | {"template": _ANIMAL_TEMPLATES[row["operator"]]}


def _generate_number_rows(template: str, operand: str, answers: Mapping[str, int]) -> Iterator[Row]:
    """Numbers are words, which most tokenizers keep whole; digits are their aliases."""
    for operator, answer in answers.items():
        cell = {"operand": operand, "operator": operator, "template": template}
        yield cell | {"answer": _NUMBERS[answer], "aliases": str(answer)}


def _generate_arithmetic_rows() -> Iterator[Row]:
    for number in range(3, 11):
        answers = {"plus": number + 2, "minus": number - 2, "times": number * 2}
        yield from _generate_number_rows(
            "The result of {operand} {operator} two is", _NUMBERS[number], answers
        )


def _generate_addition_rows() -> Iterator[Row]:
    for number in range(1, 13):
        answers = {f"plus {_NUMBERS[step]}": number + step for step in range(1, 6)}
        yield from _generate_number_rows(
            "The result of {operand} {operator} is", _NUMBERS[number], answers
        )


def _generate_comparison_rows() -> Iterator[Row]:
    firsts, seconds = (
        (3, 9, 2, 7, 4, 12, 5, 8, 1, 10, 6, 11),
        (8, 4, 6, 1, 10, 5, 11, 2, 9, 3, 12, 7),
    )
    for a, b in zip(firsts, seconds, strict=True):
        answers = {"larger": max(a, b), "smaller": min(a, b), "first": a, "second": b}
        operand = f"{_NUMBERS[a]} and {_NUMBERS[b]}"
        yield from _generate_number_rows(
            "The {operator} of the numbers {operand} is", operand, answers
        )


BUILTIN_GRIDS: dict[str, Callable[[], Iterator[Row]]] = {
    "countries": _generate_country_rows,
    "animals": _generate_animal_rows,
    "arithmetic": _generate_arithmetic_rows,
    "add-n": _generate_addition_rows,
    "comparison": _generate_comparison_rows,
}
