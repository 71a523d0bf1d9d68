package kafkasink

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"golang.org/x/sync/semaphore"
)

// recordRetries outlasts a change of leader. Without a limit, the client would hide why a record waits.
const recordRetries = 6

// outlet holds one table's producer. Each table has its own, so that giving up on a call troubles no other.
type outlet struct {
	producer atomic.Pointer[producer]
	looking  *semaphore.Weighted // guards lookedAt, and the replacing of producer
	lookedAt time.Time
}

// producer returns a table's producer, which is replaced when it has been closed or its topic has changed.
func (s *Sink) producer(ctx context.Context, table string) (*producer, error) {
	s.mu.Lock()
	o := s.outlets[table]
	if o == nil {
		o = &outlet{looking: semaphore.NewWeighted(1)}
		s.outlets[table] = o
	}
	s.mu.Unlock()

	if err := o.looking.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer o.looking.Release(1)
	old := o.producer.Load()
	if old.open() && time.Since(o.lookedAt) < s.maxAge {
		return old, nil
	}
	// A producer would wait out a wrong password or a missing topic in silence.
	if err := s.Check(ctx, table); err != nil {
		return nil, err
	}
	topic, err := s.describeTopic(ctx, s.Topic(table))
	if err != nil {
		return nil, err
	}
	if old != nil && !old.topic.unanswered && !topic.known {
		topic = old.topic
	}
	o.lookedAt = time.Now()
	if old.open() && topic == old.topic {
		return old, nil
	} else if old != nil {
		old.close()
	}
	p, err := newProducer(s.options(), topic)
	o.producer.Store(p)
	return p, err
}

// producer is a client for one topic, until a call gives up on it.
//
// When a broker refuses a batch, the client fails all that it holds for that partition. A record
// that it was handed a moment later would be written, ahead of the earlier changes to its row. So
// the client is handed records only between flushes, and hears the brokers' answers only during one.
type producer struct {
	client *kgo.Client
	close  func()
	topic  topicSettings

	// turn is held for reading to hand records over, and for writing to flush them.
	turn sync.RWMutex
	gate answerGate
	// warm is set once a record has been written. Until the client knows the topic's
	// partitions, it keeps records aside, and hands them to itself during the flush.
	warm atomic.Bool
}

// answerGate is a hook that holds back each answer to a produce request until a flush lets it pass. Manual
// flushing is not enough: just after a flush, the client may still send what it is handed next.
type answerGate struct {
	pass   chan struct{}
	closed <-chan struct{}
}

// OnBrokerRead is called before the client acts on an answer.
func (g answerGate) OnBrokerRead(_ kgo.BrokerMetadata, key int16, _ int, _, _ time.Duration, _ error) {
	if key == int16(kmsg.Produce) {
		select {
		case <-g.pass:
		case <-g.closed:
		}
	}
}

func newProducer(opts []kgo.Opt, topic topicSettings) (*producer, error) {
	ctx, cancel := context.WithCancel(context.Background())
	gate := answerGate{pass: make(chan struct{}), closed: ctx.Done()}
	client, err := kgo.NewClient(append(opts, kgo.WithHooks(gate),
		kgo.WithContext(ctx), kgo.ManualFlushing(), kgo.ProducerLinger(0), kgo.RecordRetries(recordRetries),
		kgo.ProducerBatchMaxBytes(int32(topic.maxBytes)), kgo.BrokerMaxWriteBytes(int32(max(topic.maxBytes, 100<<20))),
		kgo.MaxBufferedRecords(1<<30), // the poller's budget bounds them
	)...)
	if err != nil {
		cancel()
		return nil, err
	}
	closeClient := sync.OnceFunc(func() {
		cancel()
		client.Close()
	})
	return &producer{client: client, close: closeClient, topic: topic, gate: gate}, nil
}

func (p *producer) open() bool { return p != nil && p.client.Context().Err() == nil }

// produce writes records, each key's in order. It fails for size only if one record is refused by itself.
// After any other failure the producer is closed, so that whatever a new one would cure is cured.
func (p *producer) produce(ctx context.Context, records []*kgo.Record) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	defer context.AfterFunc(ctx, p.close)()
	for most, alone := len(records), false; len(records) > 0; {
		n, write := min(most, len(records)), p.writeShared
		if !p.warm.Load() {
			n = 1
		}
		if alone {
			write = p.writeAlone
		}
		unwritten, err := write(records[:n])
		switch {
		case err == nil:
			p.warm.Store(true)
			records = records[n:]
			continue
		case !tooLarge(err):
			p.close()
			return cmp.Or(ctx.Err(), err)
		case alone && n == 1:
			return err
		}
		// A batch may be too large though each record fits, and it may hold other calls' records.
		most, alone = max(n/2, 1), true
		records = slices.Concat(unwritten, records[n:])
	}
	return nil
}

// writeShared writes records together with those of the calls beside it.
func (p *producer) writeShared(records []*kgo.Record) (unwritten []*kgo.Record, err error) {
	p.turn.RLock()
	w := p.handOver(records)
	p.turn.RUnlock()

	p.turn.Lock()
	defer p.turn.Unlock()
	return p.await(w)
}

// writeAlone writes records in batches that hold no others.
func (p *producer) writeAlone(records []*kgo.Record) (unwritten []*kgo.Record, err error) {
	p.turn.Lock()
	defer p.turn.Unlock()
	p.flush()
	return p.await(p.handOver(records))
}

// write is records that the client has been handed. The client's one goroutine for
// results owns the other fields until done is closed.
type write struct {
	records []*kgo.Record
	done    chan struct{}
	left    int
	failed  map[*kgo.Record]bool
	err     error
}

func (p *producer) handOver(records []*kgo.Record) *write {
	w := &write{records: records, done: make(chan struct{}), left: len(records), failed: map[*kgo.Record]bool{}}
	settle := func(r *kgo.Record, err error) {
		if err != nil {
			w.failed[r], w.err = true, cmp.Or(w.err, err)
		}
		if w.left--; w.left == 0 {
			close(w.done)
		}
	}
	for _, r := range records {
		p.client.Produce(context.Background(), r, settle)
	}
	return w
}

// flush returns once the client holds no record, or is closed.
func (p *producer) flush() {
	flushed := make(chan struct{})
	go func() {
		defer close(flushed)
		_ = p.client.Flush(p.client.Context()) // it fails only as the client closes
	}()
	for {
		select {
		case p.gate.pass <- struct{}{}:
		case <-flushed:
			return
		}
	}
}

// await waits for a write, which another call's flush may have settled already.
func (p *producer) await(w *write) (unwritten []*kgo.Record, err error) {
	select {
	case <-w.done:
		return w.unwritten(), w.err
	default:
	}
	p.flush()
	select {
	case <-w.done:
		return w.unwritten(), w.err
	case <-p.gate.closed:
		return nil, kgo.ErrClientClosed
	}
}

// unwritten returns the records that failed, in their order.
func (w *write) unwritten() (records []*kgo.Record) {
	if w.err == nil {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(w.records), func(r *kgo.Record) bool { return !w.failed[r] })
}
