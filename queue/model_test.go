package queue

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"
)

// modelMessage is a message as the documentation describes it.
type modelMessage struct {
	key, group string
	attempts   int
	holder     *Delivery // until it is settled or claimed again
	asleep     bool      // delayed, backing off, or under a lease that has not run out
}

// model drives a real queue and a plain list side by side.
type model struct {
	*rig
	rand       *rand.Rand
	receivers  []*Receiver
	pending    []*modelMessage // in commit order
	dead       []*modelMessage
	deliveries []*Delivery // all ever made, so most are stale
}

const modelAttempts = 3

func TestAgainstAModel(t *testing.T) {
	t.Parallel()
	for seed := range uint64(3) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			m := &model{rig: plainRig(t), rand: rand.New(rand.NewPCG(seed, 0))}
			for range 2 {
				m.receivers = append(m.receivers, m.receiver(ReceiverConfig{MaxAttempts: modelAttempts, MinBackoff: time.Hour}))
			}
			steps := []func(){m.sendOne, m.sendOne, m.claimAll, m.claimAll, m.expire, m.settleOne, m.settleOne, m.settleOne, m.cancelOne, m.redriveOne}
			for range 250 {
				pick(m, steps)()
			}
			// Nothing may be stranded: whatever is left can be worked off.
			for len(m.pending) > 0 {
				for _, msg := range m.pending {
					m.wake(msg)
				}
				for _, d := range m.claim() {
					m.ok(d.receiver.Ack(m.ctx, d))
					m.remove(m.find(d.Key))
				}
			}
			m.has(Stats{Dead: int64(len(m.dead))})
		})
	}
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
	out := Message{Key: msg.key, Group: msg.group}
	if msg.asleep {
		out.Delay = time.Hour
	}
	var want error
	if m.find(msg.key) != nil || byKey(m.dead, msg.key) != nil {
		want = ErrDuplicate
	} else {
		m.pending = append(m.pending, msg)
	}
	m.expect(fmt.Sprintf("send %+v", *msg), m.Send(m.ctx, out), want)
}

func (m *model) claimAll() { m.claim() }

func (m *model) claim() (all []*Delivery) {
	for r := pick(m, m.receivers); ; {
		r.sweepNext()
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
	busy, want := map[string]bool{}, 0
	for _, msg := range m.pending {
		switch d := got[msg.key]; {
		case msg.asleep || msg.group != "" && busy[msg.group]:
		case msg.holder != nil && msg.attempts == modelAttempts:
			m.kill(msg)
			continue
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
	m.deliveries = append(m.deliveries, all...)
	return all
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
	switch what := pick(m, []string{"ack", "ack in a transaction", "nack", "nack", "fail for good", "snooze", "release"}); what {
	case "ack":
		m.expect(what+" "+d.Key, r.Ack(m.ctx, d), want)
		m.remove(msg)
	case "ack in a transaction":
		m.expect(what+" "+d.Key, m.inTx(d.AckTx), want)
		m.remove(msg)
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
	if msg != nil && msg.holder != nil {
		m.expect("cancel "+key, err, ErrInFlight)
		return
	}
	if m.expect("cancel "+key, err, nil); (n == 1) != (msg != nil) {
		m.Fatalf("cancelled %d", n)
	}
	m.remove(msg)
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
	m.dead, m.pending = without(m.dead, msg), append(m.pending, &modelMessage{key: msg.key, group: msg.group})
}
