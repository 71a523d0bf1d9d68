package queue

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/speztest"
)

// modelMessage is a message as the documentation describes it.
type modelMessage struct {
	key, group, tenant string
	attempts           int
	holder             *Delivery // until it is settled or claimed again
	asleep             bool      // delayed, backing off, or under a lease that has not run out
	result             bool      // the attempt that is being settled has set one
	unique             bool      // its key stays taken after its ack
}

// model drives a real queue and a plain list side by side.
type model struct {
	*rig
	rand       *rand.Rand
	receivers  []*Receiver
	pending    []*modelMessage // in commit order
	dead       []*modelMessage
	deliveries []*Delivery // all ever made, so most are stale
	controls   Controls
	taken      map[string]bool  // by messages that were acknowledged
	finished   map[string]State // of the jobs that are kept
	tenants    bool
	began      time.Time
	ticks      int // that the schedule has sent
}

const modelAttempts = 3

// This seed has both tenants and kept jobs, so it takes the most columns through the PostgreSQL dialect.
func TestAgainstAModel(t *testing.T) {
	testModel(newRig(t, speztest.Config{Dialect: postgreSQL}), 2)
}

func TestLongAgainstAModel(t *testing.T) {
	proctest.Long(t)
	for seed := range uint64(2) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) { testModel(plainRig(t), seed) })
	}
}

func testModel(g *rig, seed uint64) {
	m := &model{rig: g, rand: rand.New(rand.NewPCG(seed, 0)), taken: map[string]bool{}, finished: map[string]State{}}
	m.tenants = seed != 1
	m.began = time.Now().Add(-5 * time.Minute).Truncate(time.Second)
	if seed > 0 {
		m.controls.Keep = time.Hour
		m.control(m.controls)
	}
	m.ok(m.Schedule(m.ctx, Schedule{Key: "tick", Cron: "@every 1000h", Missed: MissedAll}))
	for range 2 {
		m.receivers = append(m.receivers, m.receiver(ReceiverConfig{MaxAttempts: modelAttempts, MinBackoff: time.Hour}))
	}
	steps := []func(){m.sendOne, m.sendOne, m.claimAll, m.claimAll, m.expire, m.settleOne, m.settleOne, m.settleOne, m.cancelOne, m.redriveOne}
	steps = append(steps, steps...)
	steps = append(steps, m.abortOne, m.retryOne, m.setControls, m.freeKey, m.tick, m.lookAtOne, m.lookAtOne)
	for range 300 {
		pick(m, steps)()
	}
	m.controls = Controls{Keep: m.controls.Keep}
	m.control(m.controls)
	// Nothing may be stranded: whatever is left can be worked off.
	for len(m.pending) > 0 {
		for _, msg := range m.pending {
			m.wake(msg)
		}
		for _, d := range m.claim() {
			m.ok(d.receiver.Ack(m.ctx, d))
			m.acked(m.find(d.Key))
		}
	}
	m.has(Stats{Dead: int64(len(m.dead))})
}

func pick[T any](m *model, from []T) T { return from[m.rand.IntN(len(from))] }

// someKey draws from few keys, so that they collide and are reused.
func (m *model) someKey() string { return fmt.Sprint("k", m.rand.IntN(16)) }

func byKey(list []*modelMessage, key string) *modelMessage {
	if i := slices.IndexFunc(list, func(msg *modelMessage) bool { return msg.key == key }); i >= 0 {
		return list[i]
	}
	return nil
}

func without(list []*modelMessage, msg *modelMessage) []*modelMessage {
	return slices.DeleteFunc(slices.Clone(list), func(other *modelMessage) bool { return other == msg })
}

func (m *model) find(key string) *modelMessage { return byKey(m.pending, key) }
func (m *model) remove(msg *modelMessage)      { m.pending = without(m.pending, msg) }

func (m *model) acked(msg *modelMessage) {
	m.remove(msg)
	m.taken[msg.key] = msg.unique
	if m.controls.Keep > 0 || msg.result {
		m.finished[msg.key] = StateFinished
	}
}

func (m *model) cancelled(msg *modelMessage) {
	if m.remove(msg); msg != nil && m.controls.Keep > 0 {
		m.finished[msg.key] = StateCancelled
	} else if msg != nil {
		delete(m.finished, msg.key)
	}
}

func (m *model) kill(msg *modelMessage) {
	m.remove(msg)
	m.dead = append(m.dead, msg)
}

func (m *model) expect(what string, err, want error) {
	m.Helper()
	m.Log(what)
	if !errors.Is(err, want) {
		m.Fatalf("%s: got %v, want %v", what, err, want)
	}
}

func (m *model) sendOne() {
	msg := &modelMessage{key: m.someKey(), group: pick(m, []string{"", "a", "a", "b"}), asleep: m.rand.IntN(6) == 0}
	out := Message{Key: msg.key, Group: msg.group, IfExists: pick(m, []IfExists{"", "", IfExistsSkip, IfExistsReplace})}
	if m.tenants {
		msg.tenant = pick(m, []string{"", "x", "x", "y"})
		out.Tenant = msg.tenant
	}
	if msg.asleep {
		out.Delay = time.Hour
	}
	if msg.unique = m.rand.IntN(6) == 0; msg.unique {
		out.UniqueFor = time.Hour
	}
	var want error
	old := cmp.Or(m.find(msg.key), byKey(m.dead, msg.key))
	free := old == nil && !m.taken[msg.key]
	if free || old != nil && out.IfExists == IfExistsReplace {
		m.pending, m.dead = append(without(m.pending, old), msg), without(m.dead, old)
	} else if out.IfExists == "" {
		want = ErrDuplicate
	}
	sent, err := m.Enqueue(m.ctx, out)
	if m.expect(fmt.Sprintf("send %+v %s", *msg, out.IfExists), err, want); err == nil && sent[0] != (Sent{msg.key, free, old != nil && out.IfExists == IfExistsReplace}) {
		m.Fatalf("got %+v", sent)
	}
}

func (m *model) claimAll() { m.claim() }

func (m *model) claim() (all []*Delivery) {
	for r := pick(m, m.receivers); ; {
		if m.tenants { // one that its tenant's limit has turned down would pass over that tenant for a while
			r = m.receiver(ReceiverConfig{MaxAttempts: modelAttempts, MinBackoff: time.Hour})
		}
		r.run.SweepNext()
		ds := must(r.Claim(m.ctx, 1+m.rand.IntN(5)))
		if len(ds) == 0 {
			break
		}
		all = append(all, ds...)
	}
	got := map[string]*Delivery{}
	for _, d := range all {
		got[d.Key] = d
	}
	m.Log("claim", keysOf(all))
	var waiting []*modelMessage
	busy, want, passed := map[string]bool{}, 0, 0
	for _, msg := range m.pending {
		switch d := got[msg.key]; {
		case m.controls.Paused || msg.asleep || msg.group != "" && busy[msg.group]:
		case msg.holder != nil && msg.attempts == modelAttempts && (m.controls.InFlight == 0 && !m.tenants || m.job(msg.key).State == StateDead):
			m.kill(msg)
			continue
		case d == nil && msg.tenant != "" && m.controls.PerTenant.InFlight > 0:
			waiting = append(waiting, msg)
		case d == nil && m.controls.InFlight > 0:
			passed++
		case d == nil || d.Attempt != msg.attempts+1:
			m.Fatalf("%+v is due, and came as %+v", *msg, d)
		default:
			msg.attempts, msg.holder, msg.asleep = d.Attempt, d, true
			want++
		}
		busy[msg.group] = true
	}
	if len(all) != want {
		m.Fatalf("claimed %q, and only %d were due", keysOf(all), want)
	}
	if limit, held := m.controls.InFlight, m.held(); limit > 0 && (want > 0 && held > limit || passed > 0 && held < limit) {
		m.Fatalf("with a limit of %d, %d are held and %d were passed over", limit, held, passed)
	}
	m.checkTenants(all, waiting)
	m.deliveries = append(m.deliveries, all...)
	return all
}

// checkTenants checks that no tenant has passed its limit, and that none was passed over while it had room.
func (m *model) checkTenants(claimed []*Delivery, waiting []*modelMessage) {
	limit, held := m.controls.PerTenant.InFlight, map[string]int{}
	for _, msg := range m.pending {
		if msg.holder != nil && msg.asleep {
			held[msg.tenant]++
		}
	}
	for _, d := range claimed {
		if d.Tenant != "" && limit > 0 && held[d.Tenant] > limit {
			m.Fatalf("tenant %s has %d in flight", d.Tenant, held[d.Tenant])
		}
	}
	for _, msg := range waiting {
		if full := m.controls.InFlight > 0 && m.held() >= m.controls.InFlight; !full && held[msg.tenant] < limit {
			m.Fatalf("%+v was passed over", *msg)
		}
		if m.job(msg.key).Until.IsZero() { // if its lease had run out, it has been put back into its lane
			msg.holder = nil
		}
	}
}

func (m *model) wake(msg *modelMessage) {
	if msg != nil && msg.asleep {
		m.Log("elapse", msg.key)
		m.elapse(msg.key)
		msg.asleep = false
	}
}

func (m *model) expire() {
	for range 4 {
		m.wake(m.find(m.someKey()))
	}
}

func (m *model) settleOne() {
	if len(m.deliveries) == 0 {
		return
	}
	i := max(0, len(m.deliveries)-1-m.rand.IntN(8))
	d := m.deliveries[i]
	m.deliveries = slices.Delete(m.deliveries, i, i+1)
	var want error
	msg := m.find(d.Key)
	if msg == nil || msg.holder != d {
		want, msg = ErrClaimLost, &modelMessage{} // whatever follows changes nothing
	}
	r, held := d.receiver, want == nil
	msg.holder, msg.asleep = nil, true
	if msg.result = m.rand.IntN(3) == 0; msg.result {
		m.ok(d.SetResult([]byte("done")))
	}
	switch what := pick(m, []string{"ack", "ack in a transaction", "nack", "nack", "fail for good", "snooze", "release"}); what {
	case "ack":
		m.expect(what+" "+d.Key, r.Ack(m.ctx, d), want)
		m.acked(msg)
	case "ack in a transaction":
		m.expect(what+" "+d.Key, m.inTx(d.AckTx), want)
		m.acked(msg)
	case "nack":
		m.expect(what+" "+d.Key, r.Nack(m.ctx, errors.New("no"), d), want)
		if msg.attempts == modelAttempts {
			m.kill(msg)
		}
	case "fail for good":
		m.expect(what+" "+d.Key, r.Nack(m.ctx, Permanent(errors.New("no")), d), want)
		if held {
			m.kill(msg)
		}
	case "snooze":
		m.expect(what+" "+d.Key, r.Nack(m.ctx, Snooze(time.Hour), d), want)
		msg.attempts--
	case "release":
		m.expect(what+" "+d.Key, r.Release(m.ctx, d), want)
		msg.attempts, msg.asleep = msg.attempts-1, false
	}
}

func (m *model) cancelOne() {
	key := m.someKey()
	msg := m.find(key)
	n, err := m.Cancel(m.ctx, key)
	if msg != nil && msg.holder != nil && msg.asleep {
		m.expect("cancel "+key, err, ErrInFlight)
		return
	}
	if m.expect("cancel "+key, err, nil); (n == 1) != (msg != nil) {
		m.Fatalf("cancelled %d", n)
	}
	m.cancelled(msg)
}

func (m *model) redriveOne() {
	if len(m.dead) == 0 {
		return
	}
	msg := pick(m, m.dead)
	n, err := m.Redrive(m.ctx, msg.key)
	if m.expect("redrive "+msg.key, err, nil); n != 1 {
		m.Fatalf("redrove %d", n)
	}
	m.dead, m.pending = without(m.dead, msg), append(m.pending, &modelMessage{key: msg.key, group: msg.group, tenant: msg.tenant, unique: msg.unique})
}

func (m *model) held() (n int) {
	for _, msg := range m.pending {
		if msg.holder != nil && msg.asleep {
			n++
		}
	}
	return n
}

func (m *model) changes(what string, n int, err error, want bool) {
	m.Helper()
	if m.expect(what, err, nil); (n == 1) != want {
		m.Fatalf("%s changed %d", what, n)
	}
}

func (m *model) abortOne() {
	key := m.someKey()
	n, err := m.Abort(m.ctx, key)
	m.changes("abort "+key, n, err, m.find(key) != nil)
	m.cancelled(m.find(key))
}

func (m *model) retryOne() {
	key := m.someKey()
	n, err := m.Retry(m.ctx, key)
	if msg := byKey(m.dead, key); msg != nil {
		m.changes("retry dead "+key, n, err, true)
		m.dead, m.pending = without(m.dead, msg), append(m.pending, &modelMessage{key: key, group: msg.group, tenant: msg.tenant, unique: msg.unique})
	} else if msg := m.find(key); msg != nil && msg.holder == nil && msg.asleep && m.follows(msg) {
		m.expect("retry "+key, err, ErrBlocked)
	} else if msg != nil && msg.holder == nil && msg.asleep {
		m.changes("retry "+key, n, err, true)
		msg.asleep = false
	} else if !errors.Is(err, ErrBlocked) || !m.follows(msg) { // one whose delay has ended may not be parked yet
		m.expect("retry "+key, err, nil)
	}
}

// follows reports whether another message comes before msg in its group.
func (m *model) follows(msg *modelMessage) bool {
	first := slices.IndexFunc(m.pending, func(other *modelMessage) bool { return other.group == msg.group })
	return msg.group != "" && m.pending[first] != msg
}

func (m *model) setControls() {
	m.controls.Paused, m.controls.InFlight = m.rand.IntN(4) == 0, pick(m, []int{0, 0, 2, 4})
	m.controls.PerTenant.InFlight = pick(m, []int{0, 1, 2})
	m.Logf("%+v", m.controls)
	m.control(m.controls)
}

// freeKey ends the time for which a key is kept.
func (m *model) freeKey() {
	for _, key := range slices.Sorted(maps.Keys(m.taken)) {
		if m.taken[key] {
			m.elapse(key)
			m.taken[key] = false
			m.claim() // its sweep removes the key
			return
		}
	}
}

// tick makes the schedule due, and has both receivers look.
func (m *model) tick() {
	s := must(m.Schedules(m.ctx))[0]
	m.ticks++
	s.Next = m.began.Add(time.Duration(m.ticks) * time.Second)
	m.owe(s.Key, s.Next)
	paused := m.controls
	paused.Paused = true
	m.control(paused)
	var both errgroup.Group
	for _, r := range m.receivers {
		r.run.SweepNext()
		both.Go(func() error { _, err := r.Claim(m.ctx, 1); return err })
	}
	m.expect("tick", both.Wait(), nil)
	m.control(m.controls)
	m.pending = append(m.pending, &modelMessage{key: s.message(s.Next).Key})
}

func (m *model) lookAtOne() {
	key, want := m.someKey(), []State(nil)
	switch msg := m.find(key); {
	case byKey(m.dead, key) != nil:
		want = []State{StateDead}
	case msg == nil:
		want = []State{m.finished[key]}
	case msg.asleep && msg.holder != nil:
		want = []State{StateInFlight}
	case msg.asleep:
		want = []State{StateDelayed}
	default:
		want = []State{StateDue, StateBlocked}
	}
	if j, err := m.Get(m.ctx, key); !slices.Contains(want, j.State) || err != nil && !errors.Is(err, ErrNoJob) {
		m.Fatalf("%s is %q, %v; want %v", key, j.State, err, want)
	}
	exact, bounded := m.counts(), must(m.StatsUpTo(m.ctx, 100))
	if bounded.Time, bounded.OldestDue = (time.Time{}), 0; bounded != exact || int(exact.Pending()) != len(m.pending) {
		m.Fatalf("%d are pending, and the counts are %+v and %+v", len(m.pending), exact, bounded)
	}
}
