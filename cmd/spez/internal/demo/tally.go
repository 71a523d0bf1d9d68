package demo

import (
	"context"
	"errors"
	"fmt"
)

// ErrTally means that what came out differs from what went in.
var ErrTally = errors.New("the demo's tally is wrong")

// check is one line of the tally. An altered item is both missing and unexpected.
type check struct {
	what                      string
	want, missing, unexpected int
}

// compare expects got to hold each item as often as want does, in any order.
func compare[T comparable](what string, want, got []T) check {
	c, balance := check{what: what, want: len(want)}, map[T]int{}
	for _, item := range want {
		balance[item]++
	}
	for _, item := range got {
		balance[item]--
	}
	for _, n := range balance {
		c.missing, c.unexpected = c.missing+max(n, 0), c.unexpected+max(-n, 0)
	}
	return c
}

// passed does not count a check of nothing.
func (c check) passed() bool { return c.want > 0 && c.missing == 0 && c.unexpected == 0 }

func (c check) String() string {
	counted := fmt.Sprintf("%3d of %3d %s", c.want-c.missing, c.want, c.what)
	if c.passed() {
		return "ok      " + counted
	}
	return fmt.Sprintf("FAILED  %s: %d missing, %d unexpected", counted, c.missing, c.unexpected)
}

func (d *demo) tally(ctx context.Context) error {
	passed := true
	for _, f := range d.checks {
		c, err := f(ctx)
		if err != nil {
			return err
		}
		d.say("%v", c)
		passed = passed && c.passed()
	}
	if !passed {
		return ErrTally
	}
	fmt.Fprintln(d.Out, "\nEvery check passed: nothing was lost or altered.")
	return nil
}
