"""The work behind `fasthp fit`: files, ranks and the demo."""
