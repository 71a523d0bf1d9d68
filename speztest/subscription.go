package speztest

import (
	"cmp"
	"strconv"
	"time"

	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"google.golang.org/protobuf/proto"
)

const (
	replyBytes   = 2 << 20 // a reply ends with the message that passes this
	messagesAtGo = 128     // of one ordering key, before the next key has its turn
)

// subscription decides what to deliver to whom. It does no I/O and no locking.
//
// It follows Pub/Sub's rules for ordering: a key stays with one puller while any
// of its messages is out, and when one comes back, all later ones of that key
// are delivered again, acknowledged or not.
type subscription struct {
	config  *pubsubpb.Subscription
	topic   string
	publish func(topic string, msgs ...*pubsubpb.PubsubMessage) // for dead letters
	changed chan struct{}                                       // closed and replaced when there may be more to take

	keys    map[string]*sequence // the ordered sequences that have messages
	ready   []*sequence          // those with messages to deliver
	leased  map[string]*delivery // by ack id
	lastAck int64
	swept   time.Time
}

// sequence holds the messages of one ordering key, or one unordered message.
type sequence struct {
	key       string
	queue     []*delivery // starts with the oldest that is not acknowledged
	next      int         // queue[:next] has been delivered
	out       int         // how many of those are leased, all to holder
	holder    *puller
	notBefore time.Time
	ready     bool
}

type delivery struct {
	msg      *pubsubpb.PubsubMessage
	size     int64
	seq      *sequence
	number   int // rises by one along seq.queue
	attempts int32
	ackID    string // empty unless leased
	deadline time.Time
	seen     bool // the client has extended this lease, as it does on receipt
}

// puller is a stream, or one Pull call. A limit of zero is none.
type puller struct {
	maxMessages, maxBytes int64
	messages, bytes       int64
	ackSeconds            int32
	gone                  <-chan struct{}
}

func (p *puller) full() bool {
	return p.maxMessages > 0 && p.messages >= p.maxMessages || p.maxBytes > 0 && p.bytes >= p.maxBytes
}

func newSubscription(config *pubsubpb.Subscription, publish func(string, ...*pubsubpb.PubsubMessage)) *subscription {
	return &subscription{
		config: config, topic: config.Topic, publish: publish, changed: make(chan struct{}),
		keys: map[string]*sequence{}, leased: map[string]*delivery{},
	}
}

func (s *subscription) signal() {
	close(s.changed)
	s.changed = make(chan struct{})
}

func (s *subscription) add(msgs []*pubsubpb.PubsubMessage) {
	for _, m := range msgs {
		seq := s.keys[m.OrderingKey]
		if seq == nil {
			seq = &sequence{}
			if s.config.EnableMessageOrdering && m.OrderingKey != "" {
				seq.key, s.keys[m.OrderingKey] = m.OrderingKey, seq
			}
		}
		d := &delivery{msg: m, size: int64(proto.Size(m)), seq: seq}
		if n := len(seq.queue); n > 0 {
			d.number = seq.queue[n-1].number + 1
		}
		seq.queue = append(seq.queue, d)
		s.schedule(seq)
	}
	s.signal()
}

func (s *subscription) schedule(seq *sequence) {
	if !seq.ready && seq.next < len(seq.queue) {
		seq.ready, s.ready = true, append(s.ready, seq)
	}
}

// take leases one reply's worth of messages to p.
func (s *subscription) take(now time.Time, p *puller) (msgs []*pubsubpb.ReceivedMessage) {
	s.sweep(now)
	start := p.bytes
	room := func() bool { return !p.full() && len(msgs) < maxPublishCount && p.bytes-start < replyBytes }
	for turns := len(s.ready); turns > 0 && room(); turns-- {
		seq := s.ready[0]
		s.ready[0], s.ready, seq.ready = nil, s.ready[1:], false
		if (seq.out == 0 || seq.holder == p) && !now.Before(seq.notBefore) {
			for n := 0; n < messagesAtGo && seq.next < len(seq.queue) && room(); n++ {
				msgs = append(msgs, s.lease(now, seq, p))
			}
		}
		s.schedule(seq)
	}
	return msgs
}

func (s *subscription) lease(now time.Time, seq *sequence, p *puller) *pubsubpb.ReceivedMessage {
	d := seq.queue[seq.next]
	seq.next, seq.out, seq.holder = seq.next+1, seq.out+1, p
	p.messages, p.bytes = p.messages+1, p.bytes+d.size
	s.lastAck++
	d.ackID = strconv.FormatInt(s.lastAck, 10)
	d.deadline = now.Add(time.Duration(cmp.Or(p.ackSeconds, s.config.AckDeadlineSeconds, 10)) * time.Second)
	d.attempts, d.seen = d.attempts+1, false
	s.leased[d.ackID] = d
	m := &pubsubpb.ReceivedMessage{AckId: d.ackID, Message: d.msg}
	if s.config.DeadLetterPolicy != nil {
		m.DeliveryAttempt = d.attempts
	}
	return m
}

func (s *subscription) release(d *delivery) {
	if d.ackID == "" {
		return
	}
	delete(s.leased, d.ackID)
	d.ackID = ""
	d.seq.out--
	d.seq.holder.messages--
	d.seq.holder.bytes -= d.size
}

// ack ignores an id whose lease has ended, as production may.
func (s *subscription) ack(ids ...string) {
	for _, id := range ids {
		d := s.leased[id]
		if d == nil {
			continue
		}
		s.release(d)
		seq := d.seq
		for seq.next > 0 && seq.queue[0].ackID == "" {
			seq.queue[0], seq.queue, seq.next = nil, seq.queue[1:], seq.next-1
		}
		if len(seq.queue) == 0 {
			delete(s.keys, seq.key)
		}
	}
	s.signal()
}

// extend moves deadlines. Zero seconds is a nack.
func (s *subscription) extend(now time.Time, seconds int32, ids ...string) {
	for _, id := range ids {
		if d := s.leased[id]; d != nil && seconds > 0 {
			d.deadline, d.seen = now.Add(time.Duration(seconds)*time.Second), true
		} else if d != nil {
			s.giveBack(now, d)
		}
	}
}

// hangUp shortens the leases of what was still on its way when p's stream ended.
func (s *subscription) hangUp(now time.Time, p *puller) {
	for _, d := range s.leased {
		if d.seq.holder == p && !d.seen {
			d.deadline = now.Add(time.Second)
		}
	}
}

// sweep takes back what is overdue. Production would wait for the deadline of a
// client that has disconnected; no test should have to.
func (s *subscription) sweep(now time.Time) {
	if now.Sub(s.swept) < sweepEvery {
		return
	}
	s.swept = now
	for _, d := range s.leased {
		if now.After(d.deadline) || isClosed(d.seq.holder.gone) {
			s.giveBack(now, d)
		}
	}
}

func (s *subscription) giveBack(now time.Time, d *delivery) {
	if policy := s.config.DeadLetterPolicy; policy != nil && d.attempts >= cmp.Or(policy.MaxDeliveryAttempts, 5) {
		s.publish(policy.DeadLetterTopic, d.msg)
		s.ack(d.ackID)
		return
	}
	seq := d.seq
	at := d.number - seq.queue[0].number
	for _, later := range seq.queue[at:seq.next] {
		s.release(later)
	}
	seq.next = at
	if policy := s.config.RetryPolicy; policy != nil {
		least, most := 10*time.Second, 10*time.Minute
		if policy.MinimumBackoff != nil {
			least = policy.MinimumBackoff.AsDuration()
		}
		if policy.MaximumBackoff != nil {
			most = policy.MaximumBackoff.AsDuration()
		}
		seq.notBefore = now.Add(min(least<<min(d.attempts-1, 16), most))
	}
	s.schedule(seq)
	s.signal()
}
