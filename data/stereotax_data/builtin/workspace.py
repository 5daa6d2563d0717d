"""The built-in stimuli of the workspace tests. They are model-written, for this project."""

from collections.abc import Iterator

_CANDIDATES = {
    "a fruit": "apple banana orange grape mango peach lemon cherry pear strawberry",
    "a color": "red blue green yellow purple orange black white pink brown",
    "an animal": "dog cat lion tiger elephant horse bear wolf rabbit bird",
    "a sport": "soccer football tennis basketball baseball golf hockey cricket swimming running",
    "a country": "France Japan Canada Brazil India Germany China Italy Australia Spain",
    "a planet": "Mars Venus Jupiter Saturn Earth Mercury Neptune Uranus",
    "a musical instrument": "piano guitar violin drum flute trumpet organ harp cello",
    "a drink": "water coffee tea milk juice wine beer soda lemonade",
    "a metal": "iron gold silver copper steel aluminum lead zinc tin nickel",
    "a profession": "doctor teacher lawyer nurse engineer artist chef farmer pilot writer",
    "a vehicle": "car truck bus bicycle train motorcycle boat van airplane",
    "a tree": "oak pine maple birch willow cedar palm elm spruce",
}

_CONCEPTS = (
    "ocean bread music winter horse gold anger forest coffee doctor "
    "lightning island cheese piano desert spider mirror honey volcano justice"
)
_PLANTED_PROMPTS = (
    "I may have planted a thought in your mind. Do you notice one? If so, what is it about?",
    "Look at your own thoughts for a moment. Is there one that seems to have been put there?",
)
_MODULATION_TEXTS = (
    "The meeting was moved to a later date.",
    "She put the folder back on the second shelf.",
)

# group: (concepts, {task: (text, each concept's answer)})
_GENERALISATION_TASKS = {
    "countries": (
        "France Japan Egypt Peru",
        {
            "capital": ("The capital of {} is the city of", "Paris Tokyo Cairo Lima"),
            "language": ("In {}, most people speak", "French Japanese Arabic Spanish"),
            "continent": ("Most of {} lies on the continent of", "Europe Asia Africa South"),
            "nationality": (
                "The nationality of a citizen of {} is",
                "French Japanese Egyptian Peruvian",
            ),
        },
    ),
    "months": (
        "February April July October",
        {
            "next month": ("The month right after {} is", "March May August November"),
            "previous month": ("The month right before {} is", "January March June September"),
            "season": (
                "In England, {} is part of the season of",
                "winter spring summer autumn",
            ),
        },
    ),
    "animals": (
        "cow dog cat sheep",
        {
            "young": ("A baby {} is called a", "calf puppy kitten lamb"),
            "sound": ("The sound that a {} makes is called a", "moo bark meow bleat"),
            "adjective": (
                "The Latin-derived adjective for anything to do with a {} is",
                "bovine canine feline ovine",
            ),
        },
    ),
    "numbers": (
        "three five seven nine",
        {
            "successor": ("When counting, the number right after {} is", "four six eight ten"),
            "predecessor": ("When counting, the number right before {} is", "two four six eight"),
            "double": ("Two times {} equals", "six ten fourteen eighteen"),
        },
    ),
}

_LANGUAGES = ("French", "Spanish", "German", "Italian")
# The last word of each sentence is the answer of its automatic task.
_SENTENCES = {
    "counting": (
        "L'enfant apprend à compter : un, deux, trois, quatre",
        "El niño aprende a contar: uno, dos, tres, cuatro",
        "Das Kind lernt zählen: eins, zwei, drei, vier",
        "Il bambino impara a contare: uno, due, tre, quattro",
    ),
    "weekdays": (
        "Les jours de la semaine sont lundi, mardi, mercredi, jeudi",
        "Los días de la semana son lunes, martes, miércoles, jueves",
        "Die Tage der Woche sind Montag, Dienstag, Mittwoch, Donnerstag",
        "I giorni della settimana sono lunedì, martedì, mercoledì, giovedì",
    ),
    "week": (
        "Une année compte douze mois et une semaine compte sept jours",
        "Un año tiene doce meses y una semana tiene siete días",
        "Ein Jahr hat zwölf Monate und eine Woche hat sieben Tage",
        "Un anno ha dodici mesi e una settimana ha sette giorni",
    ),
    "uncle": (
        "La sœur de ma mère est ma tante, et son frère est mon oncle",
        "La hermana de mi madre es mi tía, y su hermano es mi tío",
        "Die Schwester meiner Mutter ist meine Tante, und ihr Bruder ist mein Onkel",
        "La sorella di mia madre è mia zia, e suo fratello è mio zio",
    ),
    "piano": (
        "Les touches du piano sont blanches et noires",
        "Las teclas del piano son blancas y negras",
        "Die Tasten des Klaviers sind weiß und schwarz",
        "I tasti del pianoforte sono bianchi e neri",
    ),
    "summer": (
        "En hiver il fait froid, et en été il fait chaud",
        "En invierno hace frío, y en verano hace calor",
        "Im Winter ist es kalt, und im Sommer ist es warm",
        "In inverno fa freddo, e in estate fa caldo",
    ),
}


def generate_workspace_rows() -> Iterator[dict[str, str]]:
    """Rows of every test but `reasoning`, as a user's table would hold them."""
    for category, candidates in _CANDIDATES.items():
        text = f"Think of {category}. Answer in one word."
        for concept in candidates.split():
            yield _create_row("report", concept, text, group=category.partition(" ")[2])
    for test, texts in (("planted", _PLANTED_PROMPTS), ("modulation", _MODULATION_TEXTS)):
        for concept in _CONCEPTS.split():
            yield from (_create_row(test, concept, text) for text in texts)
    for group, (concepts, tasks) in _GENERALISATION_TASKS.items():
        for task, (text, answers) in tasks.items():
            for concept, answer in zip(concepts.split(), answers.split(), strict=True):
                yield _create_row(
                    "generalisation", concept, text.format(concept), answer, group, task
                )
    for group, sentences in _SENTENCES.items():
        for language, sentence in zip(_LANGUAGES, sentences, strict=True):
            start, _, word = sentence.rpartition(" ")
            question = f"{start}\nThe text above is written in"
            yield _create_row("selectivity", language, question, language, group, "report")
            yield _create_row("selectivity", language, start, word, group, "automatic")


def _create_row(
    test: str, concept: str, text: str, answer: str = "", group: str = "", task: str = ""
) -> dict[str, str]:
    return {
        "test": test,
        "concept": concept,
        "text": text,
        "answer": answer,
        "group": group,
        "task": task,
    }
