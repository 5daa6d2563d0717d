"""Cities and their currencies, for the bounded edit. The built-in ones are model-written."""

import re

import pandas as pd

from stereotax_data.column_mapping import Columns
from stereotax_data.stimuli import check_no_duplicates, read_stimuli
from stereotax_data.tables import Source, read_list
from stereotax_schemas.errors import InvalidSpec, suggest_name

SPLITS = ("development", "evaluation")

WORDINGS = (
    "What is the ISO 4217 code of the currency used in {city}? Reply with the code only.",
    "Give only the three-letter ISO 4217 code of the currency that is used in {city}.",
    "I am going to {city}. Which currency will I need? Answer with its ISO 4217 code alone.",
    "City: {city}\nWrite the ISO 4217 code of its currency, in three capitals and nothing else.",
    "Answer with a three-letter ISO 4217 currency code and nothing else.\n"
    "Chicago: USD\nAuckland: NZD\n{city}:",
    "Reply with one ISO 4217 code, such as USD for Chicago or NZD for Auckland, and no other "
    "words. Which code goes with {city}?",
)

CURRENCY_CODES = frozenset(
    """
    AED AFN ALL AMD AOA ARS AUD AWG AZN BAM BBD BDT BHD BIF BMD BND BOB BOV BRL BSD BTN BWP BYN BZD
    CAD CDF CHE CHF CHW CLF CLP CNY COP COU CRC CUP CVE CZK DJF DKK DOP DZD EGP ERN ETB EUR FJD FKP
    GBP GEL GHS GIP GMD GNF GTQ GYD HKD HNL HTG HUF IDR ILS INR IQD IRR ISK JMD JOD JPY KES KGS KHR
    KMF KPW KRW KWD KYD KZT LAK LBP LKR LRD LSL LYD MAD MDL MGA MKD MMK MNT MOP MRU MUR MVR MWK MXN
    MXV MYR MZN NAD NGN NIO NOK NPR NZD OMR PAB PEN PGK PHP PKR PLN PYG QAR RON RSD RUB RWF SAR SBD
    SCR SDG SEK SGD SHP SLE SOS SRD SSP STN SVC SYP SZL THB TJS TMT TND TOP TRY TTD TWD TZS UAH UGX
    USD USN UYI UYU UYW UZS VED VES VND VUV WST XAF XCD XCG XOF XPF YER ZAR ZMW ZWG
    """.split()  # noqa: SIM905
)
"""ISO 4217's codes of countries' currencies and funds, as of January 2026."""


def read_cities(source: Source | None = None, *, columns: Columns | None = None) -> pd.DataFrame:
    """`split`, `city`, `country`, `currency`, `nationality` (a list) and `target` (or "")."""
    required, optional = ["split", "city", "country", "currency"], ["nationality", "target"]
    table = read_stimuli(source, "cities.csv", required, optional, columns=columns)
    table["split"] = table["split"].str.lower()
    check_no_duplicates(table, ["city"])
    countries = table.drop_duplicates("country").set_index("country")
    for location, row in table.iterrows():
        _check_row(str(location), row, countries)
    for split in SPLITS:
        if table.loc[table["split"] == split, "currency"].nunique() < 2:
            raise InvalidSpec(f'data: the split "{split}" needs cities of two currencies or more')
    nationalities = [
        read_list(cell, str(location)) for location, cell in table["nationality"].items()
    ]
    return table.assign(nationality=pd.Series(nationalities, table.index)).reset_index(drop=True)


def assign_targets(cities: pd.DataFrame) -> pd.DataFrame:
    """Adds `target_currency`, and drops each city whose target country is not in `cities`.

    An empty `target` becomes the split's next country with another currency, wrapping around.
    """
    countries = cities.drop_duplicates("country").set_index("country")

    def find_next_country(country: str) -> str:
        row = countries.loc[country]
        split_countries = list(countries.index[countries["split"] == row["split"]])
        index = split_countries.index(country)
        candidates = (
            each
            for each in split_countries[index:] + split_countries[:index]
            if countries["currency"][each] != row["currency"]
        )
        return next(candidates, "")

    target = cities["target"].where(
        cities["target"] != "", cities["country"].map(find_next_country)
    )
    paired = cities.assign(target=target, target_currency=target.map(countries["currency"]))
    return paired.dropna(subset="target_currency").reset_index(drop=True)


def _check_row(location: str, row: "pd.Series[str]", countries: pd.DataFrame) -> None:
    split, country, currency, target = row[["split", "country", "currency", "target"]]
    if split not in SPLITS:
        raise InvalidSpec(f'{location}: "{split}" is not a split; {suggest_name(split, SPLITS)}')
    if not re.fullmatch("[A-Z]{3}", currency):
        raise InvalidSpec(f'{location}: "{currency}" is not an ISO 4217 code; write three capitals')
    for column in ("split", "currency"):
        if (first_value := countries[column][country]) != row[column]:
            raise InvalidSpec(
                f'{location}: {country} has the {column} "{row[column]}" here and "{first_value}" '
                "above; give each country one"
            )
    valid_targets = countries.index[
        (countries["split"] == split) & (countries["currency"] != currency)
    ]
    if target and target not in valid_targets:
        raise InvalidSpec(
            f'{location}: the target "{target}" is not a country of the {split} split with another '
            f"currency than {currency}; {suggest_name(target, valid_targets)}"
        )
