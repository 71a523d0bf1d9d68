package kafkasink

// LookEachTime has the sink ask about its topics and schemas before every batch.
func (s *Sink) LookEachTime() { s.maxAge = 0 }
