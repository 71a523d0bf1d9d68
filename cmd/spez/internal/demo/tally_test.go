package demo

import (
	"context"
	"errors"
	"strings"
	"testing"
)

func TestCompareFindsEveryKindOfFault(t *testing.T) {
	a, b := order{ID: 1, Cents: 100}, order{ID: 2, Cents: 200}
	for want, got := range map[string][]order{
		"ok        2 of   2 orders":                          {b, a},
		"FAILED    1 of   2 orders: 1 missing, 0 unexpected": {a},
		"FAILED    1 of   2 orders: 1 missing, 1 unexpected": {a, {ID: 2, Cents: 201}},
		"FAILED    2 of   2 orders: 0 missing, 1 unexpected": {a, b, b},
	} {
		if line := compare("orders", []order{a, b}, got).String(); line != want {
			t.Errorf("got %q, want %q", line, want)
		}
	}
	if compare[order]("orders", nil, nil).passed() {
		t.Error("a check of nothing passed")
	}
}

func TestOneFailedCheckFailsTheTally(t *testing.T) {
	var out strings.Builder
	d := &demo{Config: Config{Out: &out}}
	for _, got := range [][]int{{1}, nil, {1}} {
		d.checks = append(d.checks, func(context.Context) (check, error) { return compare("payments", []int{1}, got), nil })
	}
	err := d.tally(t.Context())
	if said := out.String(); !errors.Is(err, ErrTally) || strings.Count(said, "FAILED") != 1 || strings.Contains(said, "Every check passed") {
		t.Errorf("got %v after:\n%s", err, said)
	}
}
