#include "base/fail.hpp"
#include "broker/broker.hpp"

namespace tensord::broker {

Broker::Outcome Broker::serve(Call& call, const wire::Share& share) {
  if (share.ticket.size() < 16 || share.ticket.size() > 128 || state_.tickets.contains(share.ticket)) {
    fail(Code::invalid_argument, "a ticket must be 16 to 128 random bytes of its own");
  }
  if (share.claims == 0 || share.ttl == 0) fail(Code::invalid_argument, "a ticket's claims and ttl must be above 0");
  const auto sponsor = state_.client_by_secret.find(share.sponsor);
  const bool sponsored = sponsor != state_.client_by_secret.end();
  StoredValue value = resolve(call, share.value);
  require(call, Right::read, value);
  charge(call, {.stored_bytes = stored_size(value, share.ticket.size()), .ticket = true});
  for (const HoldId hold : share.value.holds) mark_shared(call.client, hold);
  commit(TicketAdded{share.ticket,
                     {std::move(value), sponsored ? kNever : later_by(now_, share.ttl), share.claims,
                      sponsored ? sponsor->second : 0, share.ttl}});
  return wire::Done{};
}

Broker::Outcome Broker::serve(Call& call, const wire::Claim& claim) {
  const auto ticket = state_.tickets.find(claim.ticket);
  if (ticket == state_.tickets.end()) {
    fail(Code::not_found,
         "the ticket is used up, has expired or is not from this daemon; share with more claims or a longer ttl");
  }
  wire::Found found = grant(call, ticket->second.value, true);
  if (const ClientId sponsor = ticket->second.sponsor; sponsor != 0 && !state_.clients.contains(sponsor))
    commit(TicketsRenewed{sponsor, now_});
  if (ticket->second.claims > 1) {
    commit(TicketClaimed{claim.ticket});
  } else {
    remove_ticket(claim.ticket);
  }
  return found;
}

void Broker::remove_ticket(const std::string& ticket) {
  const StoredValue removed{state_.tickets.at(ticket).value.parts};
  commit(TicketRemoved{ticket});
  unanchored(removed);
}

void Broker::start_tickets_sponsored_by(ClientId sponsor) {
  for (auto sponsored = state_.sponsored_tickets.lower_bound({sponsor, ""});
       sponsored != state_.sponsored_tickets.end() && sponsored->first == sponsor; ++sponsored) {
    commit(TicketExpirySet{sponsored->second, later_by(now_, state_.tickets.at(sponsored->second).ttl)});
  }
}

void Broker::expire_tickets() {
  while (!state_.ticket_expiries.empty() && state_.ticket_expiries.begin()->first <= now_) {
    const std::string name = state_.ticket_expiries.begin()->second;
    const Ticket& ticket = state_.tickets.at(name);
    const auto claimed = state_.last_claims.find(ticket.sponsor);
    const Nanos renewed = claimed == state_.last_claims.end() ? 0 : later_by(claimed->second, ticket.ttl);
    if (renewed > now_) {
      commit(TicketExpirySet{name, renewed});
    } else {
      remove_ticket(name);
    }
  }
}

}  // namespace tensord::broker
