"""Writes the tutorial's synthetic data: payments.csv, confirmed.txt, and the next day's today.csv."""

import csv
import random
from collections.abc import Iterator
from datetime import datetime, timedelta
from itertools import count
from pathlib import Path

type Payment = tuple[str, str, float, str]  # payer, payee, amount, device

rng = random.Random(1)
payment_ids = count(1)
accounts = [f"{number:05}" for number in range(4000)]
members = rng.sample(accounts, 60)
rings = [members[start : start + 10] for start in range(0, len(members), 10)]


def generate_legitimate_payments(payment_count: int) -> Iterator[Payment]:
    for _ in range(payment_count):
        payer, payee = rng.sample(accounts, 2)
        yield payer, payee, rng.lognormvariate(3.5, 1.2), f"d{int(payer) // 2}"  # a household shares a device


def generate_ring_payments(ring: int, payer: str, payment_count: int) -> Iterator[Payment]:
    """Members pay each other, in ordinary amounts and often from one of the ring's two devices."""
    for payee in rng.sample([member for member in rings[ring] if member != payer], payment_count):
        device = rng.choice([f"d{int(payer) // 2}", f"d{9000 + 2 * ring}", f"d{9001 + 2 * ring}"])
        yield payer, payee, rng.lognormvariate(3.5, 1.2), device


def write_payments(name: str, payments: list[Payment], start: datetime, day_count: int) -> None:
    with Path(name).open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["payment_id", "time", "payer", "payee", "amount", "device"])
        for index, (payer, payee, amount, device) in enumerate(rng.sample(payments, len(payments))):
            time = start + timedelta(seconds=index * day_count * 86_400 // len(payments))
            writer.writerow([next(payment_ids), time, payer, payee, f"{amount:.2f}", device])


ring_payments = [
    payment for ring in range(len(rings)) for payer in rings[ring] for payment in generate_ring_payments(ring, payer, 3)
]
write_payments(
    "payments.csv", [*generate_legitimate_payments(16_000), *ring_payments], datetime(2026, 3, 1), day_count=30
)
Path("confirmed.txt").write_text("".join(f"{member}\n" for ring in rings for member in ring[:3]))
write_payments(
    "today.csv",
    [*generate_legitimate_payments(500), *generate_ring_payments(0, "04711", 4)],
    datetime(2026, 3, 31),
    day_count=1,
)
Path("truth.txt").write_text("".join(f"{member}\n" for member in [*members, "04711"]))
