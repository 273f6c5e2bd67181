#include "broker/objects/tickets.hpp"

#include "base/fail.hpp"

namespace tensord::broker {

Outcome Tickets::serve(Call& call, const wire::Share& share) {
  const State& state = context_.state();
  if (share.ticket.size() < 16 || share.ticket.size() > 128 || state.tickets.contains(share.ticket)) {
    fail(Code::invalid_argument, "a ticket must be 16 to 128 random bytes of its own");
  }
  if (share.claims == 0 || share.ttl == 0) fail(Code::invalid_argument, "a ticket's claims and ttl must be above 0");
  const auto sponsor = state.client_by_secret.find(share.sponsor);
  const bool sponsored = sponsor != state.client_by_secret.end();
  StoredValue value = values_.resolve(call, share.value);
  access_.require(call, Right::read, value);
  limit_evictor_.make_room(call, {.stored_bytes = stored_size(value, share.ticket.size()), .ticket = true});
  values_.mark_shared(call, share.value);
  context_.commit(TicketAdded{share.ticket,
                              {std::move(value), sponsored ? kNever : later_by(context_.now(), share.ttl), share.claims,
                               sponsored ? sponsor->second : 0, share.ttl}});
  return wire::Done{};
}

Outcome Tickets::serve(Call& call, const wire::Claim& claim) {
  const State& state = context_.state();
  const auto ticket = state.tickets.find(claim.ticket);
  if (ticket == state.tickets.end()) {
    fail(Code::not_found,
         "the ticket is used up, has expired or is not from this daemon; share with more claims or a longer ttl");
  }
  wire::Found found = values_.grant(call, ticket->second.value, true);
  if (const ClientId sponsor = ticket->second.sponsor; sponsor != 0 && !state.clients.contains(sponsor)) {
    context_.commit(TicketsRenewed{sponsor, context_.now()});
  }
  if (ticket->second.claims > 1) {
    context_.commit(TicketClaimed{claim.ticket});
  } else {
    remove(claim.ticket);
  }
  return found;
}

void Tickets::remove(const std::string& ticket) {
  const StoredValue removed{context_.state().tickets.at(ticket).value.parts};
  context_.commit(TicketRemoved{ticket});
  holds_.daemon_refs_dropped(removed);
}

void Tickets::expire() {
  const State& state = context_.state();
  while (!state.ticket_expiries.empty() && state.ticket_expiries.begin()->first <= context_.now()) {
    const std::string name = state.ticket_expiries.begin()->second;
    const Ticket& ticket = state.tickets.at(name);
    const auto claimed = state.last_claims.find(ticket.sponsor);
    const Nanos renewed = claimed == state.last_claims.end() ? 0 : later_by(claimed->second, ticket.ttl);
    if (renewed > context_.now()) {
      context_.commit(TicketExpirySet{name, renewed});
    } else {
      remove(name);
    }
  }
}

void Tickets::sponsor_ended(ClientId sponsor) {
  const State& state = context_.state();
  for (auto sponsored = state.sponsored_tickets.lower_bound({sponsor, ""});
       sponsored != state.sponsored_tickets.end() && sponsored->first == sponsor; ++sponsored) {
    const std::string& ticket = sponsored->second;
    context_.commit(TicketExpirySet{ticket, later_by(context_.now(), state.tickets.at(ticket).ttl)});
  }
}

}  // namespace tensord::broker
