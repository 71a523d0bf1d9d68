package kafkasink

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strings"

	"github.com/twmb/franz-go/pkg/sr"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/internal/httperr"
)

// subject returns the name under which the registry keeps the versions of a key's or a value's schema. A
// subject's versions must be compatible, which those of two tables never are. So a shared topic's subjects
// are named as by Confluent's TopicRecordNameStrategy.
func (s *Sink) subject(part string, schema *avro.Schema) string {
	if s.cfg.SharedTopic {
		var record struct{ Namespace, Name string }
		_ = json.Unmarshal([]byte(schema.String()), &record) // a schema is JSON
		part = strings.TrimPrefix(record.Namespace+"."+record.Name, ".")
	}
	return s.Topic(schema.Table()) + "-" + part
}

// register returns the start of Confluent's wire format for a schema.
func (s *Sink) register(ctx context.Context, part string, schema *avro.Schema) ([]byte, error) {
	subject := s.subject(part, schema)
	id, err := s.cfg.Registry.RegisterSchema(ctx, subject, sr.Schema{Schema: schema.String()}, -1, -1)
	return binary.BigEndian.AppendUint32([]byte{0}, uint32(id)), explainRegistry(subject, err)
}

func (s *Sink) checkCompatible(ctx context.Context, schema *avro.Schema) error {
	subject, given := s.subject("value", schema), sr.Schema{Schema: schema.String()}
	if _, err := s.cfg.Registry.LookupSchema(ctx, subject, given); err == nil {
		return nil
	}
	result, err := s.cfg.Registry.CheckCompatibility(ctx, subject, -1, given)
	if e, ok := errors.AsType[*sr.ResponseError](err); ok {
		first := e.ErrorCode == sr.ErrSubjectNotFound.Code || e.ErrorCode == sr.ErrVersionNotFound.Code
		if first || e.StatusCode == http.StatusForbidden { // a user may be allowed only to register
			return nil
		}
	}
	if err == nil && !result.Is {
		return failure.Refuse("the schema registry finds the table's schema incompatible with the last of %s: "+
			"lower the subject's compatibility level, or choose another topic", subject)
	}
	return explainRegistry(subject, err)
}

// explainRegistry quotes no answer, since that may echo the request and its login.
func explainRegistry(subject string, err error) error {
	e, answered := errors.AsType[*sr.ResponseError](err)
	switch {
	case err == nil:
		return nil
	case failure.IsRefusal(err), failure.IsOutage(err): // from the client's own hooks
	case !answered:
		err = httperr.Cause(err)
	case e.StatusCode < http.StatusInternalServerError && e.StatusCode != http.StatusTooManyRequests:
		return failure.Refuse("the schema registry refuses the schema for %s with %d %s, error %d: check its URL, "+
			"the login and the subject's compatibility level", subject, e.StatusCode, http.StatusText(e.StatusCode), e.ErrorCode)
	default:
		err = fmt.Errorf("it answers %d %s", e.StatusCode, http.StatusText(e.StatusCode))
	}
	return failure.Outage(fmt.Errorf("ask the schema registry about %s: %w", subject, err))
}
