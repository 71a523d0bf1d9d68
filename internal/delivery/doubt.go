package delivery

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/spez/spez/internal/failure"
)

// A broken destination refuses sound rows just as a sound one refuses a broken row. So a row that is
// refused alone is only a suspect. Its lane offers rows from behind it as witnesses, and the suspect is to
// blame if it is refused again after the target has taken one. Until then the position stays before it.

// ErrRefusesAll is reported while a target has refused a row, and takes no other.
var ErrRefusesAll = errors.New("the destination takes no row")

const (
	// eagerWitnesses is how many are offered without a pause. Each lies twice as far behind as the last,
	// so that a long run of bad rows is crossed in a few requests.
	eagerWitnesses = 16
	// lastFew is the most suspects that may be blamed for want of a later witness: see [Pipeline.onlyLeftovers].
	lastFew = 16
	// settleTime is how long a suspect first waits for a witness to be read, or to pass in another lane.
	settleTime = time.Second
	// maxHolds is how many pauses a suspect is held for before its pipeline lets go, and reads again.
	// A scan then finds a row that has been mended since.
	maxHolds = 60
)

// accept notes that the target has taken a request that began at a time.
func (t *Target) accept(began time.Time) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if began.After(t.accepted) {
		t.accepted, t.excused = began, nil
	}
}

// acceptedAfter reports whether the target has taken a request that began at a time or later.
func (t *Target) acceptedAfter(at time.Time) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return !t.accepted.IsZero() && !t.accepted.Before(at)
}

// excuse reports whether an event may be blamed with no witness. Few may, until the target takes another.
func (t *Target) excuse(id string) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.excused) < lastFew && !slices.Contains(t.excused, id) {
		t.excused = append(t.excused, id)
	}
	return slices.Contains(t.excused, id)
}

// trial is the inquiry into one suspect, which is the first unsent item of its lane.
type trial[P any] struct {
	*Pipeline[P]
	lane    *lane
	batch   []*Item
	suspect *Item
	// refused has the groups of the suspect and of the witnesses that fared no better. Their later rows must wait.
	refused map[string]bool
	// stride is how many possible witnesses to pass over.
	stride int
	holds  int
}

// judge returns nil once a suspect, which is in the batch, has been sent or has its refusal.
func (p *Pipeline[P]) judge(ctx context.Context, l *lane, batch []*Item, suspect *Item, refusal error) error {
	if suspect.doubted.IsZero() {
		suspect.doubted = time.Now()
	}
	p.noteDoubt(+1)
	defer p.noteDoubt(-1)
	refused := map[string]bool{suspect.Event.Group(): true}
	t := &trial[P]{Pipeline: p, lane: l, batch: batch, suspect: suspect, refused: refused}
	for settled := time.Now().Add(settleTime); ; {
		witnessed, err := t.hearWitness(ctx)
		if err != nil {
			return err
		}
		guilty := suspect.Target.acceptedAfter(suspect.doubted)
		switch {
		case guilty, witnessed && len(t.refused) <= eagerWitnesses:
		case time.Now().Before(settled):
			t.awaitChange(ctx, time.Until(settled))
			continue
		case time.Since(settled) < p.cfg.Timeout && p.readsOn():
			t.awaitChange(ctx, settleTime)
			continue
		case p.onlyLeftovers() && suspect.Target.excuse(suspect.Event.ID):
			guilty = true
		default:
			if err := t.hold(ctx, refusal); err != nil {
				return err
			}
		}
		if refusal = p.attemptAlone(ctx, l, suspect, nil); !failure.IsPermanent(refusal) {
			for _, it := range t.behind() { // the fault was the target's, and says nothing of them
				it.doubted = time.Time{}
			}
			return refusal
		}
		if guilty {
			p.blame(suspect, refusal)
			return nil
		}
	}
}

func (p *Pipeline[P]) blame(it *Item, refusal error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	it.Refusal = refusal
}

// hearWitness offers one row of another group, and reports whether there was one.
func (t *trial[P]) hearWitness(ctx context.Context) (bool, error) {
	if t.suspect.Target.acceptedAfter(t.suspect.doubted) {
		return false, ctx.Err()
	}
	witness := t.nextWitness()
	if witness == nil {
		return false, ctx.Err()
	}
	err := t.attempt(ctx, t.lane, []*Item{witness}, nil)
	if failure.IsPermanent(err) {
		t.refused[witness.Event.Group()], t.stride, err = true, min(2*t.stride+1, 1<<20), nil
	}
	return true, err
}

// nextWitness picks the first unsent row of some group. It casts the suspect's doubt on the
// rows that this one overtakes, so that they need no witness of their own.
func (t *trial[P]) nextWitness() (witness *Item) {
	seen := map[string]bool{}
	for _, it := range t.behind() {
		if it.doubted.IsZero() {
			it.doubted = t.suspect.doubted
		}
		if group := it.Event.Group(); !t.refused[group] && !seen[group] {
			if witness, seen[group] = it, true; len(seen) > t.stride {
				break
			}
		}
	}
	return witness
}

// behind returns the lane's undecided items, in order.
func (t *trial[P]) behind() []*Item {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.DeleteFunc(slices.Concat(t.batch, t.lane.queue), (*Item).decided)
}

// hold reports that the target takes nothing, and pauses.
func (t *trial[P]) hold(ctx context.Context, refusal error) error {
	// The refusal is quoted, since the error must not look like a row's.
	err := fmt.Errorf("%w from the one committed at %s on: %s", ErrRefusesAll,
		t.suspect.Event.CommitTime.UTC().Format(time.RFC3339Nano), refusal.Error())
	if t.cfg.Failed != nil && t.cfg.Failed(ctx, t.suspect.Target, err) {
		return err
	}
	if t.holds++; t.getsStuck(err, t.holds >= maxHolds) {
		return errStuck
	}
	return t.outage.Wait(ctx, err)
}

// awaitChange waits for a chunk to be pushed or a batch to be settled, for at most some time.
func (p *Pipeline[P]) awaitChange(ctx context.Context, most time.Duration) {
	p.mu.Lock()
	changed := p.changed.Next()
	p.mu.Unlock()
	select {
	case <-changed:
	case <-time.After(most):
	case <-ctx.Done():
	}
}

// readsOn reports whether the reader has more rows, and is yet to try them on a pipeline that has a suspect.
func (p *Pipeline[P]) readsOn() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return (p.wanted > 0 && !p.full || p.justPushed()) && p.stuck == nil && !p.finishing
}

// justPushed reports whether the reader may be between two chunks. The caller holds the lock.
func (p *Pipeline[P]) justPushed() bool { return time.Since(p.pushedAt) < settleTime }

// onlyLeftovers reports whether all that is unsent is a few rows, which were committed before their targets last
// took another. That is how a bad row looks when it happens to be the last of its read, with none behind it.
func (p *Pipeline[P]) onlyLeftovers() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.wanted > 0 || p.justPushed() { // the reader has more
		return false
	}
	left := 0
	for _, c := range p.pending {
		for i := range c.items {
			if it := &c.items[i]; it.decided() || it.done {
				continue
			} else if left++; left > lastFew || !it.Target.acceptedAfter(it.Event.CommitTime) {
				return false
			}
		}
	}
	return true
}

// shed drops the data of the delivered rows behind a suspect, which would leave no room for a witness.
// The caller holds the lock.
func (p *Pipeline[P]) shed() {
	for _, c := range p.pending {
		var freed int64
		for i := range c.items {
			if it := &c.items[i]; it.done {
				freed += it.share
				it.Event.Data, it.row, it.share = nil, nil, 0
			}
		}
		if freed > 0 && p.cfg.Budget.trim(&p.account, freed) {
			c.size -= freed
		}
	}
}

// noteDoubt counts the lanes that have a suspect. While any has, the reader and another lane may
// go on, to find a witness.
func (p *Pipeline[P]) noteDoubt(change int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.doubts += change
	p.changed.Raise()
	p.wake()
}
