package monitor

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/poller/internal/catalog"
	"github.com/spez/spez/poller/internal/state"
	"github.com/spez/spez/poller/internal/tableplan"
)

// identifyTimeout keeps a destination that is away from holding up the start of the others.
const identifyTimeout = 5 * time.Second

// Open reads the feed's state, and completes the settings with what only the sinks can tell,
// so that the two can be compared.
func (f *Feed) Open(ctx context.Context) (*state.View, error) {
	view, err := f.Store.View(ctx)
	if err != nil {
		return nil, err
	}
	return view, f.identify(ctx, view)
}

// identify fails only if a destination has a new name, and cannot say whether it is the same.
func (f *Feed) identify(ctx context.Context, view *state.View) error {
	identities, errs := f.identities(ctx)
	for i := range f.Settings.Tables {
		t := &f.Settings.Tables[i]
		t.Identity = identities[i]
		if b := view.Bindings[t.ID]; errs[i] != nil && b.Identity != "" && b.Destination != t.Destination {
			return failure.Outage(fmt.Errorf("cannot tell whether %s is %s: %w", t.Destination, b.Destination, errs[i]))
		}
	}
	return nil
}

func (f *Feed) identities(ctx context.Context) ([]string, []error) {
	ctx, cancel := context.WithTimeout(ctx, identifyTimeout)
	defer cancel()
	identities, errs := make([]string, len(f.Tables)), make([]error, len(f.Tables))
	f.eachTable(func(i int, t *tableplan.Table) { identities[i], errs[i] = f.Identify(ctx, t.ID) })
	return identities, errs
}

// identityChanged reports whether a destination has been replaced under its name, or has first answered.
func (f *Feed) identityChanged(ctx context.Context) bool {
	identities, errs := f.identities(ctx)
	for i, t := range f.Settings.Tables {
		if errs[i] == nil && identities[i] != t.Identity {
			return true
		}
	}
	return false
}

// recallFilters gives each table, before it is planned, the former filters under which its consumer may hold rows.
func (f *Feed) recallFilters(ctx context.Context, view *state.View) error {
	for i, t := range f.Tables {
		settings := &f.Settings.Tables[i]
		former := f.Settings.FormerFilters(view, *settings)
		if slices.Equal(former, settings.Former) {
			continue
		}
		infos, err := f.Catalog.Columns(ctx, catalog.Latest, t.Name)
		if err != nil {
			return err
		}
		settings.Former = former
		if info := infos[t.ID]; info != nil {
			settings.FormerUnusable = !t.RecallFilters(info, former)
		}
	}
	return nil
}

// Shaping returns each table's [tableplan.Table.Fingerprint], by ID.
func (f *Feed) Shaping() map[string]string {
	shaping := make(map[string]string, len(f.Tables))
	for _, t := range f.Tables {
		shaping[t.ID] = t.Fingerprint()
	}
	return shaping
}
