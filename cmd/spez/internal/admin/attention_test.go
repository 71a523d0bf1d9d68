package admin

import (
	"slices"
	"testing"
	"time"
)

func kinds(items []item) (all []string) {
	for _, it := range items {
		all = append(all, it.Kind)
	}
	return all
}

func TestNothingHidesAPause(t *testing.T) {
	since := time.Unix(1, 0)
	feed := func(exit string, replicas ...Replica) []item {
		return feedItems(Feed{ID: "f", PausedSince: since, Exit: Problem{What: exit}, Replicas: replicas})
	}
	queue := func(q Queue) []item {
		q.Paused, q.PausedSince = true, since
		return queueItems(q, since)
	}
	for _, c := range []struct {
		items []item
		want  []string
	}{
		{feed(""), []string{Paused}},
		{feed("a fault"), []string{Stopped, Paused}},
		{feed("", Replica{State: Paused}, Replica{State: Running}), []string{Pausing}},
		{queue(Queue{OldestDueSeconds: 1000}), []string{Paused}},
		{queue(Queue{InFlight: 1}), []string{Pausing}},
		{queue(Queue{Error: "no count"}), []string{"unreadable", Paused}},
	} {
		if got := kinds(c.items); !slices.Equal(got, c.want) || c.items[len(got)-1].Since != since {
			t.Errorf("got %+v, want %v", c.items, c.want)
		}
	}
}

func TestAdviceNamesItsFeed(t *testing.T) {
	const flags = "--feed-name billing"
	for text, want := range map[string]string{
		"`spez resync T`, or `spez doctor`": "`spez resync T " + flags + "`, or `spez doctor " + flags + "`",
		"`spez feeds resume billing`":       "`spez feeds resume billing`",
		"`spez switch-source`":              "`spez switch-source`",
		"`spez queue create jobs`":          "`spez queue create jobs`",
		"`spez status --feed-name other`":   "`spez status --feed-name other`",
		"set `tableName` for spez run":      "set `tableName` for spez run",
	} {
		if got := Aim(text, flags); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
